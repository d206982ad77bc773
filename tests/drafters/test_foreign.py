"""Drafting across tokenizers. A broken bridge changes no text, so most tests count guesses."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.drafters.excerpt import LONGEST_READ
from forerun.drafters.foreign.drafter import ForeignDrafter
from forerun.policy import plan
from forerun.requests.options import Options
from forerun.runtime import Runtime
from forerun.settings import Settings
from tests import vocabularies
from tests.cases import slow_after
from tests.drafting import Clock, Wrapped, costed, finish, outcome
from tests.tiny import CHATML, byte_tokenizer, letter_tokenizer, make_checkpoint
from tests.vocabularies import TEXTS, Reciter, byte_level, make_codec, metaspace

OPENING = "Say:"
PAIRS = {
    "byte-level for metaspace": (metaspace, byte_level),
    "metaspace for byte-level": (byte_level, metaspace),
    "coarse for fine": (lambda: byte_level(300), byte_level),
    "fine for coarse": (byte_level, lambda: byte_level(300)),
}
ODD = {
    "without bytes": vocabularies.without_bytes,
    "word pieces": vocabularies.word_pieces,
    "whole words": vocabularies.whole_words,
    "three letters": lambda: letter_tokenizer(3),
    "single bytes": lambda: byte_tokenizer(["<other>"]),
}
MODES = [{"max_tokens": 30}, {"max_tokens": 30, "temperature": 0.7, "top_k": 40, "seed": 3}]


@pytest.fixture(autouse=True)
def no_drafter_fails(caplog):
    """The engine would drop one and go on, which would hide its fault."""
    yield
    warnings = [r.message for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert not [message for message in warnings if "drafter" in message]


def runtime_of(codec, target, draft_codec, draft, *, eos_ids=(), **settings):
    clock = Clock()
    drafter = ForeignDrafter(
        costed(draft, clock, lambda rows: 0.02), draft_codec, codec, target.info.vocab_size
    )
    target = costed(target, clock, lambda rows: 1 + rows / 100)
    target.info = replace(target.info, weight_bytes=50)
    settings = Settings(cache_budget=10**6, **settings)
    return Runtime(settings, target, codec, [drafter], eos_ids=frozenset(eos_ids), clock=clock)


def recite(codec, draft_codec, text, *, draft=None, gamma=4, **options):
    """The statistics of a reply that both models know."""
    whole = f"{OPENING} {text}"
    draft = draft or Reciter(draft_codec, whole)
    length = len(codec.opened(codec.encode(whole))) - len(codec.opened(codec.encode(OPENING)))
    with runtime_of(codec, Reciter(codec, whole), draft_codec, draft, gamma=gamma) as runtime:
        reply = finish(runtime, OPENING, raw=True, max_tokens=length, **options).reply
    assert reply.text == f" {text}"
    return reply.stats


def assert_kept(stats):
    assert stats.accepted >= 0.95 * stats.drafted
    assert stats.accepted > 0.7 * stats.completion_tokens  # at most 0.8, in drafts of four


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("pair", PAIRS)
def test_a_draft_that_knows_the_text_is_kept(pair, text):
    assert_kept(recite(*(make_codec(make()) for make in PAIRS[pair]), TEXTS[text]))


@pytest.mark.parametrize("text", slow_after(1, TEXTS))
@pytest.mark.parametrize("step", [1, -1])
def test_so_is_one_across_a_real_vocabulary(small_codec, text, step):
    codec, draft_codec = [small_codec, make_codec(metaspace())][::step]
    # A large vocabulary may cut the start of a word otherwise than the whole of it.
    draft = Reciter(draft_codec, f"{OPENING} {TEXTS[text]}", forgiving=True)
    assert_kept(recite(codec, draft_codec, TEXTS[text], draft=draft))


@pytest.mark.parametrize("options", [{"temperature": 1, "seed": 1}, {"temperature": 1}])
def test_so_is_one_for_a_sampled_reply(options):
    codecs = make_codec(byte_level()), make_codec(metaspace())
    assert_kept(recite(*codecs, TEXTS["english"], **options))


def test_so_is_one_that_cannot_branch():
    codec, draft_codec = make_codec(byte_level()), make_codec(metaspace())
    draft = Reciter(draft_codec, f"{OPENING} {TEXTS['code']}", trees=False)
    assert_kept(recite(codec, draft_codec, TEXTS["code"], draft=draft))


@pytest.mark.parametrize("text", slow_after(1, TEXTS))
def test_the_policy_makes_long_drafts_of_it(text):
    stats = recite(make_codec(byte_level()), make_codec(metaspace()), TEXTS[text], gamma="auto")
    assert stats.completion_tokens > 5 * stats.target_passes


def test_a_draft_that_knows_another_text_is_not_kept():
    codec, draft_codec = make_codec(byte_level()), make_codec(metaspace())
    draft = Reciter(draft_codec, f"{OPENING} {TEXTS['code']}")
    assert recite(codec, draft_codec, TEXTS["english"], draft=draft).accepted < 20


def test_a_draft_in_doubt_offers_both_branches(monkeypatch):
    codec, draft_codec = make_codec(byte_level()), make_codec(metaspace())
    rng = np.random.default_rng(0)

    def forward(model, segments):
        output = model.forward(segments)
        for row in output.logits:
            row[rng.integers(100)] = rng.choice([29.8, 30.2])  # half the time, a wrong one leads
        return output

    draft = Wrapped(Reciter(draft_codec, f"{OPENING} {TEXTS['english']}"), forward)
    trees = recite(codec, draft_codec, TEXTS["english"], draft=draft, gamma="auto")
    monkeypatch.setattr(plan, "_WIDTH", 1)  # the same policy, which gets no second choices
    chains = recite(codec, draft_codec, TEXTS["english"], draft=draft, gamma="auto")
    assert trees.target_passes < 0.75 * chains.target_passes


def numbered_lines(count):
    return "".join(f"{n}. The keeper wrote {n * 7919}.\n" for n in range(count))


def test_the_work_of_a_round_does_not_grow_with_the_text(monkeypatch):
    codec, draft_codec, text = make_codec(byte_level()), make_codec(metaspace()), numbered_lines(60)
    draft, encoded = Reciter(draft_codec, f"{OPENING} {text}"), []
    for each in (codec, draft_codec):

        def encode(part, work=each.encode):
            encoded.append(0 if part.endswith(text) else len(part))  # `recite` encodes it whole
            return work(part)

        monkeypatch.setattr(each, "encode", encode)
    stats = recite(codec, draft_codec, text, draft=draft)
    assert_kept(stats)
    assert stats.completion_tokens > 900
    assert max(draft.passes) < 16
    assert max(encoded) < 80


def test_past_its_context_the_draft_goes_on_from_a_window():
    codec, draft_codec, text = make_codec(byte_level()), make_codec(metaspace()), numbered_lines(30)
    draft = Reciter(draft_codec, f"{OPENING} {text}", context=128, recent=40)
    assert_kept(recite(codec, draft_codec, text, draft=draft))
    assert 100 < draft.longest <= 128


def test_of_a_long_prompt_the_draft_reads_the_end():
    codec, draft_codec, text = make_codec(byte_level()), make_codec(metaspace()), numbered_lines(40)
    draft = Reciter(draft_codec, text, context=128, recent=40)
    with runtime_of(codec, Reciter(codec, text), draft_codec, draft, gamma=4) as runtime:
        assert_kept(finish(runtime, numbered_lines(35), raw=True, max_tokens=60).reply.stats)
    assert sum(draft.passes) < 400 < len(draft_codec.opened(draft_codec.encode(text)))


def test_of_a_prompt_that_fits_but_is_long_it_reads_an_excerpt_once():
    codec, draft_codec = make_codec(byte_level()), make_codec(metaspace())
    text = numbered_lines(130)
    draft = Reciter(draft_codec, text, context=8192, recent=40)
    target = Reciter(codec, text, context=8192)
    with runtime_of(codec, target, draft_codec, draft, gamma=4) as runtime:
        assert_kept(finish(runtime, numbered_lines(120), raw=True, max_tokens=30).reply.stats)
        first = sum(draft.passes)
        assert_kept(finish(runtime, numbered_lines(124), raw=True, max_tokens=30).reply.stats)
    assert len(draft_codec.opened(draft_codec.encode(text))) > 1.5 * LONGEST_READ
    assert LONGEST_READ - 64 < first < LONGEST_READ + 100
    assert sum(draft.passes) - first < 200


class TestChat:
    TEMPLATE = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    ANSWER = TEXTS["english"]

    def chat(self, template, draft_text):
        codec = make_codec(byte_level(), CHATML)
        tags = ["<user>", "<assistant>", "<end>"]
        draft_codec = make_codec(metaspace(special_tokens=tags), template)
        text = f"<|im_start|>user\nWho came?<|im_end|>\n<|im_start|>assistant\n{self.ANSWER}"
        target, draft = Reciter(codec, f"{text}<|im_end|>"), Reciter(draft_codec, draft_text)
        eos_ids = [codec.token_id("<|im_end|>")]
        return runtime_of(codec, target, draft_codec, draft, eos_ids=eos_ids, gamma=4), draft

    def test_the_draft_reads_its_own_template_and_its_eos_ends_nothing(self):
        runtime, _ = self.chat(self.TEMPLATE, f"<user>Who came?<end><assistant>{self.ANSWER}<end>")
        with runtime:
            reply = finish(runtime, "Who came?").reply
        assert (reply.text, reply.finish_reason) == (self.ANSWER, "stop")
        assert_kept(reply.stats)

    @pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}"])
    def test_without_one_it_reads_the_targets_text(self, template):
        runtime, _ = self.chat(template, f"user\nWho came?\nassistant\n{self.ANSWER}")
        with runtime:
            assert_kept(finish(runtime, "Who came?").reply.stats)

    def test_an_early_eos_of_the_draft_cuts_no_reply_short(self):
        runtime, _ = self.chat(self.TEMPLATE, "<user>Who came?<end><assistant>The<end><end>")
        with runtime:
            assert finish(runtime, "Who came?").reply.text == self.ANSWER


def test_a_special_token_of_both_vocabularies_is_guessed():
    codec, draft_codec = make_codec(byte_level()), make_codec(metaspace())
    text = OPENING + " the<|im_end|>" * 20
    with runtime_of(
        codec, Reciter(codec, text), draft_codec, Reciter(draft_codec, text), gamma=4
    ) as runtime:
        assert_kept(finish(runtime, OPENING, raw=True, max_tokens=36).reply.stats)


def test_the_drafts_cache_travels_with_a_kept_prefix():
    codec, draft_codec, text = make_codec(byte_level()), make_codec(metaspace()), numbered_lines(25)
    draft = Reciter(draft_codec, text)
    with runtime_of(codec, Reciter(codec, text), draft_codec, draft, gamma=4) as runtime:
        finish(runtime, numbered_lines(20), raw=True, max_tokens=20)
        first = sum(draft.passes)
        assert_kept(finish(runtime, numbered_lines(22), raw=True, max_tokens=31).reply.stats)
    assert sum(draft.passes) - first < first / 3


def test_requests_share_the_drafts_passes():
    codec, draft_codec, text = make_codec(byte_level()), make_codec(metaspace()), numbered_lines(25)
    segments = []

    def forward(model, some):
        segments.append(len(some))
        return model.forward(some)

    draft = Wrapped(Reciter(draft_codec, text), forward)
    with runtime_of(codec, Reciter(codec, text), draft_codec, draft, gamma=4) as runtime:
        options = Options(raw=True, max_tokens=200)
        requests = [runtime.prepare(numbered_lines(count), options) for count in (1, 4, 9)]
        for _, event in runtime.run_many(requests):
            assert_kept(event.reply.stats)
    assert max(segments) == 3


def compare_on_random_models(tmp_path, tokenizer, draft_tokenizer, prompts, **settings):
    """Returns the statistics of the speculative replies."""
    target = make_checkpoint(tmp_path / "target", tokenizer=tokenizer)
    draft = make_checkpoint(tmp_path / "draft", tokenizer=draft_tokenizer, seed=1)
    stats = []
    with (
        forerun.load(target, draft=draft, threads=1, **settings) as engine,
        forerun.load(target, draft="none", threads=1) as plain,
    ):
        for prompt in prompts:
            for mode in MODES:
                reply = engine.generate(prompt, **mode)
                assert outcome(reply) == outcome(plain.generate(prompt, **mode))
                stats.append(reply.stats)
    return stats


@pytest.mark.parametrize(
    ("pair", "gamma"), slow_after(2, zip(PAIRS, [3, "auto", "auto", 3], strict=True))
)
def test_greedy_and_seeded_replies_equal_plain_decoding(tmp_path, pair, gamma):
    tokenizers = (make() for make in PAIRS[pair])
    stats = compare_on_random_models(tmp_path, *tokenizers, TEXTS.values(), gamma=gamma)
    assert gamma == "auto" or all(each.drafted > 15 for each in stats)


@pytest.mark.parametrize(("odd", "step"), [(odd, step) for step in (-1, 1) for odd in ODD])
@pytest.mark.slow
def test_an_odd_tokenizer_on_either_side_changes_nothing(tmp_path, odd, step):
    tokenizers = [byte_level(), ODD[odd]()][::step]
    prompts = [[1, 2, 1], *([" ".join(text[:60] for text in TEXTS.values())] if step == 1 else ())]
    compare_on_random_models(tmp_path, *tokenizers, prompts, gamma=3)


def test_a_draft_that_lacks_some_characters_guesses_the_others():
    codec, draft_codec = make_codec(byte_level()), make_codec(vocabularies.without_bytes())
    text = "The keeper ☂ didn't expect visitors ✈ in the winter, yet each of them came. " * 3
    assert "☂" not in draft_codec.tokenizer.get_vocab()
    draft = Reciter(draft_codec, f"{OPENING} {text}", forgiving=True)
    stats = recite(codec, draft_codec, text, draft=draft)
    assert stats.accepted > 0.5 * stats.completion_tokens


def test_a_draft_that_gives_nan_only_stops_guessing():
    codec, draft_codec = make_codec(byte_level()), make_codec(metaspace())

    def forward(model, segments):
        output = model.forward(segments)
        output.logits[:] = np.nan
        return output

    draft = Wrapped(Reciter(draft_codec, OPENING), forward)
    assert recite(codec, draft_codec, TEXTS["english"], draft=draft).drafted == 0
