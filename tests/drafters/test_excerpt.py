"""A draft's cache is hidden by verification, so these tests watch what it holds."""

import pytest

from forerun.drafters.excerpt import LONGEST_KEPT, LONGEST_READ, OPENING, Excerpt
from forerun.drafters.interface import Ask, Context
from forerun.drafters.model import ModelDrafter
from tests.drafting import Wrapped, assemble, finish, outcome
from tests.native import open_model, random_tokens
from tests.tiny import make_checkpoint

TEXT = random_tokens(5000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


class Watched:
    """A runtime whose draft is the target, and what that draft has read."""

    def __init__(self, folder):
        self.read = []

        def forward(model, segments):
            self.read += segments[0].tokens
            return model.forward(segments)

        draft = Wrapped(open_model(folder), forward)
        self.runtime = assemble(folder, open_model(folder), draft, gamma=2)

    def answer(self, prompt):
        self.read = []
        return finish(self.runtime, prompt, max_tokens=8).reply


def test_any_stretch_of_an_excerpt_is_that_of_its_tokens():
    whole = [*TEXT[:OPENING], *TEXT[OPENING + 100 : 900]]
    excerpt, bounds = Excerpt(100), (0, 5, OPENING - 1, OPENING, OPENING + 1, 800)
    assert excerpt.of(TEXT[:900]) == whole
    for start in bounds:
        for end in bounds:
            assert excerpt.of(TEXT[:900], start, end) == whole[start:end]
    lengths = [excerpt.length(whole) for whole in (9, OPENING + 50, OPENING + 101)]
    assert lengths == [9, OPENING, OPENING + 1]


def test_a_prompt_that_is_not_long_is_read_whole(folder):
    watched = Watched(folder)
    stats = watched.answer(TEXT[:LONGEST_READ]).stats
    assert watched.read[:LONGEST_READ] == TEXT[:LONGEST_READ]
    assert stats.accepted == stats.drafted > 0


def test_of_a_long_one_the_draft_reads_both_ends_and_the_reply_is_the_same(folder):
    watched = Watched(folder)
    reply = watched.answer(TEXT[:2000])
    assert watched.read[: 2000 - 1024] == TEXT[:OPENING] + TEXT[OPENING + 1024 : 2000]
    assert len(watched.read) < LONGEST_READ + 30
    plain = finish(assemble(folder, open_model(folder)), TEXT[:2000], max_tokens=8).reply
    assert outcome(reply) == outcome(plain)


def test_later_turns_add_to_the_excerpt_until_it_has_grown_long(folder):
    watched, counts = Watched(folder), []
    for length in (1500, 2400, 3300, 4200, 4300):
        watched.answer(TEXT[:length])
        counts.append(round(len(watched.read), -2))
    assert LONGEST_READ + 1800 < LONGEST_KEPT < LONGEST_READ + 2700
    assert counts == [1000, 900, 900, 600, 100]  # the fourth reads all but the opening afresh


@pytest.mark.parametrize("earlier", [TEXT[:2000], [*TEXT[:500], *TEXT[3000:4500]], TEXT[:700]])
def test_a_reused_cache_holds_exactly_the_excerpt(folder, earlier, monkeypatch):
    watched, checked, propose = Watched(folder), [], ModelDrafter.propose
    watched.answer(earlier)
    fresh = ModelDrafter("fresh", open_model(folder), watched.runtime.target.info.vocab_size)

    def compared(drafter, asks):
        (state, paths, *limits), answers = asks[0], propose(drafter, asks)
        if list(paths) == [()]:
            context = Context(state.excerpt.of(state.context.tokens), 1, state.context.sampler)
            own = fresh.open(context)
            own.excerpt = Excerpt()
            (got,), (expected,) = answers[0][()], propose(fresh, [Ask(own, paths, *limits)])[0][()]
            checked.append((got.token, got.confidence) == (expected.token, expected.confidence))
        return answers

    monkeypatch.setattr(ModelDrafter, "propose", compared)
    watched.answer(TEXT[:2200])
    assert len(checked) > 1
    assert all(checked)


@pytest.mark.parametrize(
    ("read", "whole", "context", "length"),
    [(1024, 2300, 8192, 1324), (1024, 2300, 1500, 1020), (394, 1372, 8192, 988)],
)
def test_an_excerpt_is_cut_afresh_if_it_outgrows_the_draft_or_loses_its_recent_part(
    read, whole, context, length
):
    assert Excerpt(976).continued(read, whole, context).length(whole) == length
