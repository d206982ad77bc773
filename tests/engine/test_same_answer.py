"""Greedy and seeded replies equal plain decoding, whatever drafts them."""

import itertools

import numpy as np
import pytest

import forerun
from tests.cases import slow_but
from tests.drafting import Oracle, assert_all_origins, finish, outcome
from tests.native import DTYPES, open_model, score
from tests.tiny import DRAFT_NOISE, FAMILIES, byte_tokenizer, make_checkpoint, make_family

PROMPT = "Tell me a story."
MODES = [
    {"max_tokens": 120, "logprobs": 2},
    {"max_tokens": 120, "logprobs": 2, "temperature": 0.5, "top_p": 0.9, "seed": 3},
]
PROCESSORS = {
    "repetition_penalty": 1.3,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.2,
    "logit_bias": {101: 2.5, 32: -100},
    "min_p": 0.05,
    "top_k": 20,
}


_plain_replies = {}


def plain(folder, dtype="auto", prompt=PROMPT, **options):
    """Many tests ask for the same one. A folder that has been asked about must stay as it is."""
    if (key := repr((folder, dtype, prompt, options))) not in _plain_replies:
        with forerun.load(folder, draft="none", dtype=dtype, threads=1) as engine:
            _plain_replies[key] = engine.generate(prompt, **options)
    return _plain_replies[key]


def compare(folder, modes=MODES, dtype="auto", **settings):
    """Returns the speculative replies' last events."""
    with forerun.load(folder, dtype=dtype, threads=1, **settings) as engine:
        events = [finish(engine, PROMPT, **mode) for mode in modes]
    for event, mode in zip(events, modes, strict=True):
        assert outcome(event.reply) == outcome(plain(folder, dtype, **mode))
    return events


def test_plain_decoding_is_the_argmax_of_a_run_without_a_cache(tiny_target):
    reply = plain(tiny_target, max_tokens=40, logprobs=3)
    tokens = reply.prompt_token_ids + reply.token_ids
    logits = score(open_model(tiny_target), tokens[:-1])[-40:].astype(np.float64)
    assert reply.token_ids == logits.argmax(axis=1).tolist()
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    tops = [[other.logprob for other in entry.top] for entry in reply.logprobs]
    np.testing.assert_allclose(tops, -np.sort(-logprobs)[:, :3], atol=1e-5)
    assert [entry.logprob for entry in reply.logprobs] == [top[0] for top in tops]
    assert (reply.stats.target_passes, reply.stats.drafted) == (39, 0)


@pytest.mark.parametrize("gamma", slow_but([1, 8], range(1, 9)))
def test_every_gamma(tiny_target, tiny_draft, gamma):
    assert_all_origins(*compare(tiny_target, draft=tiny_draft, gamma=gamma))


DRAFTS = ["model", "lookup", "recycle", "quantized", "skip:1", "model+lookup+skip"]
# Each drafter meets floats and quantised weights, and each dtype of a target meets a mix.
PAIRS = [
    *itertools.product(DRAFTS, ["f32", "q4"]),
    *((DRAFTS[-1], dtype) for dtype in DTYPES if dtype not in ("f32", "q4", "q5")),
]


@pytest.mark.parametrize(
    ("draft", "dtype"), slow_but([(DRAFTS[-1], "q4"), ("recycle", "f32")], PAIRS)
)
def test_every_drafter_and_dtype(tiny_target, tiny_draft, draft, dtype):
    drafts = [tiny_draft if name == "model" else name for name in draft.split("+")]
    # Each request twice, so that lookup has an earlier reply to copy.
    events = compare(tiny_target, MODES * 2, dtype, draft=drafts, gamma=2)
    if (draft, dtype) == ("quantized", "q4"):  # the target itself
        assert all(event.reply.stats.accepted == event.reply.stats.drafted > 0 for event in events)
    else:
        assert_all_origins(*events)
    compare(tiny_target, MODES * 2, dtype, draft=drafts)


@pytest.mark.parametrize("family", slow_but(["llama", "qwen3_5_moe_text"], FAMILIES))
def test_every_family(tmp_path, family):
    target = make_family(tmp_path / "target", family)
    draft = make_family(tmp_path / "draft", family, noise=DRAFT_NOISE)
    assert_all_origins(*compare(target, MODES * 2, "q8", draft=[draft, "lookup"], gamma=3))
    assert_all_origins(*compare(target, MODES, "f32", draft="quantized", gamma=3))
    for event in compare(target, MODES, "q8", draft=target, draft_dtype="q8", gamma=3):
        assert event.reply.stats.accepted == event.reply.stats.drafted > 80
    for errors in (0.3, 1):
        oracle = Oracle(plain(target, "f32", **MODES[0]), errors)
        (event,) = compare(target, MODES[:1], "f32", draft=oracle, gamma=5)
        assert (event.reply.stats.accepted == 0) == (errors == 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("errors", [0, 0.3, 1])
def test_right_wrong_and_random_plugins_past_a_sliding_window(tmp_path, errors, mode):
    folder = make_checkpoint(tmp_path, model_type="mistral", sliding_window=8)
    (event,) = compare(folder, [mode], draft=Oracle(plain(folder, **mode), errors), gamma=5)
    stats = event.reply.stats
    assert stats.drafted > 90
    assert (stats.accepted == stats.drafted, stats.accepted == 0) == (errors == 0, errors == 1)
    assert stats.completion_tokens == 1 + stats.target_passes + stats.accepted


@pytest.mark.parametrize("extra", [{}, PROCESSORS])
@pytest.mark.parametrize("dtype", ["f32", "q4"])
def test_an_identical_draft_is_always_accepted(tiny_target, dtype, extra):
    settings = {"draft": tiny_target, "draft_dtype": dtype, "gamma": 4}
    modes = [{**mode, **extra, "max_tokens": 301} for mode in MODES]
    events = compare(tiny_target, modes, dtype, **settings)
    with forerun.load(tiny_target, dtype=dtype, threads=1, **settings) as engine:
        events.append(finish(engine, PROMPT, max_tokens=301, temperature=1, **extra))
    for event in events:
        assert event.reply.stats.accepted == event.reply.stats.drafted == 240


def test_penalties_and_bias_with_a_draft_that_errs(tiny_target, tiny_draft):
    modes = [{**mode, **PROCESSORS} for mode in MODES]
    events = compare(tiny_target, modes, draft=tiny_draft, gamma=3)
    assert_all_origins(*events)
    assert " " not in events[0].reply.text
    assert events[0].reply.text != plain(tiny_target, **MODES[0]).text


@pytest.mark.parametrize(("target_size", "draft_size"), [(259, 320), (320, 259)])
def test_embeddings_padded_to_different_sizes(tmp_path, target_size, draft_size):
    target = make_checkpoint(tmp_path / "target", vocab_size=target_size)
    draft = make_checkpoint(tmp_path / "draft", vocab_size=draft_size, noise=DRAFT_NOISE)
    modes = [*MODES, {**MODES[1], "logit_bias": {target_size - 1: 6}}]
    events = compare(target, modes, draft=draft, gamma=3)
    assert_all_origins(*events)
    assert target_size - 1 in events[2].reply.token_ids


@pytest.mark.parametrize("options", [{"seed": 1}, {}, {"logit_bias": {300: -1}}])
def test_ids_past_the_tokenizers_end_are_never_sampled(tmp_path, options):
    target = make_checkpoint(tmp_path, vocab_size=320)
    with forerun.load(target, draft="quantized", gamma=3, threads=1) as engine:
        reply = engine.generate(PROMPT, max_tokens=200, temperature=3, **options)
    assert len(reply.token_ids) == 200
    assert max(reply.token_ids) < 259


def test_only_the_targets_eos_stops(tmp_path, tiny_target):
    eos = plain(tiny_target, max_tokens=5).token_ids[-1]
    tokenizer = byte_tokenizer(("<a>", "<b>", "<c>"))
    draft = make_checkpoint(tmp_path, tokenizer=tokenizer, generation_config={"eos_token_id": eos})
    assert compare(tiny_target, draft=draft, gamma=3)[0].reply.finish_reason == "length"


def test_a_draft_with_a_shorter_context(tmp_path, tiny_target):
    draft = make_checkpoint(tmp_path, noise=DRAFT_NOISE, max_position_embeddings=90)
    assert_all_origins(*compare(tiny_target, draft=draft, gamma=3))


@pytest.mark.parametrize("mode", MODES)
def test_predictions_right_edited_wrong_and_empty(tiny_target, mode):
    mode = {**mode, "logit_bias": dict.fromkeys(range(128, 259), -100)}  # text that reads back
    text = plain(tiny_target, **mode).text
    predictions = [text, text[:30] + "an insertion" + text[30:70] + text[80:], "~" * 99, ""]
    modes = [{**mode, "prediction": prediction} for prediction in predictions]
    events = compare(tiny_target, modes, draft="lookup", gamma=7)
    right, edited, wrong, empty = (event.reply.stats for event in events)
    assert right.accepted_prediction_tokens >= 100
    assert right.rejected_prediction_tokens == 0
    assert edited.accepted_prediction_tokens > 80
    assert wrong.accepted_prediction_tokens < 5 < wrong.rejected_prediction_tokens
    assert (
        empty.accepted_prediction_tokens == empty.rejected_prediction_tokens == 0 < empty.accepted
    )


def test_unseeded_replies_differ(tiny_target, tiny_draft):
    with forerun.load(tiny_target, draft=tiny_draft, gamma=3, threads=1) as engine:
        texts = {engine.generate(PROMPT, max_tokens=30, temperature=1).text for _ in range(5)}
    assert len(texts) == 5


@pytest.mark.slow
def test_a_real_model(small_model):
    modes = [{"max_tokens": 24}, {"max_tokens": 24, "temperature": 1, "seed": 1}]
    assert_all_origins(*compare(small_model, modes, draft="quantized", gamma=3))
