import numpy as np
import pytest

import forerun
from forerun.backends.interface import Output
from forerun.drafters import recycle
from forerun.drafters.interface import Ask, Context
from forerun.drafters.recycle import RecycleDrafter
from tests.cases import slow_after
from tests.drafting import assert_all_origins, finish, outcome


def start(drafter, prompt):
    return drafter.open(Context(list(prompt), len(prompt), sampler=None))


def score(state, favourites, then=()):
    """One round: at each place, the target's favourites in their order, and what it then writes."""
    logits = np.full((len(favourites), 100), -50, np.float32)
    for row, tokens in zip(logits, favourites.values(), strict=True):
        row[tokens] = -np.arange(len(tokens))
    state.scored(list(favourites), Output(logits))
    state.context.tokens += then
    state.commit()


def paths(drafter, state, depth=8, width=3):
    def under(path, guesses):
        for guess in guesses:
            yield (*path, guess.token)
            yield from under((*path, guess.token), guess.children)

    (answer,) = drafter.propose([Ask(state, [()], depth, width)])
    return list(under((), answer[()]))


@pytest.fixture
def drafter():
    return RecycleDrafter(across_requests=False)


def test_a_refused_row_teaches_what_follows_its_token(drafter):
    state = start(drafter, [10])
    score(state, {(): [11], (20,): [21], (20, 21): [22]}, then=[11])
    score(state, {(): [20]}, then=[20])
    assert (21, 22) in paths(drafter, state)


def test_a_tree_has_the_alternatives_and_a_chain_has_none(drafter):
    state = start(drafter, [10])
    score(state, {(): [11], (20,): [21, 22], (20, 21): [23]}, then=[11])
    score(state, {(): [20]}, then=[20])
    assert {(21,), (22,), (21, 23)} <= set(paths(drafter, state))
    assert max(map(len, paths(drafter, state, depth=1))) == 1
    chain = paths(drafter, state, width=1)
    assert [len(path) for path in chain] == list(range(1, len(chain) + 1))


def test_the_last_two_tokens_decide_between_two_uses_of_one(drafter):
    state = start(drafter, [10])
    score(state, {(): [1], (1, 5): [6], (2, 5): [7]})
    for before, expected in ((1, 6), (2, 7)):
        state.context.tokens += [before, 5]
        ranked = [path[0] for path in paths(drafter, state, depth=1) if path[0] in (6, 7)]
        assert ranked[0] == expected


def test_the_prompt_is_a_source(drafter):
    state = start(drafter, [10, 11, 12, 10])
    assert state.unread == 4
    assert paths(drafter, state, depth=2) == [(11,), (11, 12)]
    assert state.unread == 0


def test_a_refused_row_teaches_what_comes_at_its_position(drafter):
    state = start(drafter, [10])
    score(state, {(): [11], (20,): [21, 11], (20, 30): [31]}, then=[11])
    guessed = paths(drafter, state)
    assert guessed[:2] == [(21,), (21, 31)]
    assert (31,) not in guessed
    assert (11,) not in guessed  # a token seldom follows itself


@pytest.mark.parametrize("shared", [False, True])
def test_another_request_learns_from_rows_only_if_replies_are_shared(shared):
    drafter = RecycleDrafter(across_requests=shared)
    score(start(drafter, [30, 31, 10]), {(): [11]}, then=[11])
    assert ((11,) in paths(drafter, start(drafter, [10]))) == shared
    assert (31,) not in paths(drafter, start(drafter, [30]))
    drafter.forget()
    assert paths(drafter, start(drafter, [10])) == []


def test_a_full_table_drops_what_was_written_longest_ago(drafter, monkeypatch):
    monkeypatch.setattr(recycle, "_MAX_ENTRIES", 2)
    prompt = [10, 11, 12, 13]
    assert paths(drafter, start(drafter, [*prompt, 13]), depth=1) == [(13,)]
    assert paths(drafter, start(drafter, [*prompt, 10])) == []


@pytest.mark.parametrize(
    ("backend", "options"),
    slow_after(2, [("native", {}), ("native", {"temperature": 0.3, "seed": 5}), ("torch", {})]),
)
def test_the_reply_is_that_of_plain_decoding(tiny_target, backend, options):
    events = []
    for draft in ("none", "recycle"):
        with forerun.load(tiny_target, draft=draft, gamma=6, backend=backend, threads=1) as engine:
            events.append(finish(engine, "Hello", max_tokens=150, **options))
    assert outcome(events[1].reply) == outcome(events[0].reply)
    assert_all_origins(events[1])
