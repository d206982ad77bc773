import pytest

import forerun
from tests.drafting import Oracle, outcome
from tests.tiny import make_checkpoint

PROMPT = "Count to ten."
VARIED = {"frequency_penalty": 50, "logit_bias": dict.fromkeys(range(128, 259), -100)}


@pytest.fixture(scope="module")
def plain(tiny_target):
    with forerun.load(tiny_target, draft="none", threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def whole(plain):
    """A reply in which no token comes twice, and each is one character."""
    reply = plain.generate(PROMPT, max_tokens=14, **VARIED)
    assert len(set(reply.text)) == 14
    return reply


def drafts(folder, whole):
    return [folder, "quantized", "skip", "lookup", Oracle(whole), Oracle(whole, 0.3)]


@pytest.mark.parametrize("offset", range(8))
@pytest.mark.slow
def test_eos_at_each_offset_of_a_run(tmp_path, whole, offset):
    eos = {"eos_token_id": [258, whole.token_ids[offset]]}
    folder = make_checkpoint(tmp_path, generation_config=eos)
    for draft in drafts(folder, whole):
        with forerun.load(folder, draft=draft, gamma=5, threads=1) as engine:
            for limit in range(1, 11):
                reply = engine.generate(PROMPT, max_tokens=limit, **VARIED)
                assert reply.token_ids == whole.token_ids[: min(limit, offset + 1)]
                assert reply.text == whole.text[: min(limit, offset)]
                assert reply.finish_reason == ("stop" if limit > offset else "length")
                assert reply.stats.completion_tokens == len(reply.token_ids)


@pytest.mark.parametrize("offset", range(8))
def test_a_stop_string_at_each_offset_of_a_run(tiny_target, whole, offset):
    stop = ["never", whole.text[offset : offset + 3]]
    for draft in drafts(tiny_target, whole):
        with forerun.load(tiny_target, draft=draft, gamma=5, threads=1) as engine:
            for limit in range(1, 13):
                chunks = list(engine.stream(PROMPT, max_tokens=limit, stop=stop, **VARIED))
                reply, stopped = chunks[-1].reply, limit >= offset + 3
                assert reply.token_ids == whole.token_ids[: min(limit, offset + 3)]
                # A reply that ends inside the stop string gets the held-back text.
                assert reply.text == whole.text[: offset if stopped else limit]
                assert reply.finish_reason == ("stop" if stopped else "length")
                assert "".join(chunk.text for chunk in chunks) == reply.text
                assert [token for chunk in chunks for token in chunk.token_ids] == reply.token_ids


def test_prompts_just_short_of_the_context(tiny_target, plain):
    with forerun.load(tiny_target, draft=tiny_target, gamma=5, threads=1) as engine:
        for room in range(1, 10):
            reply = engine.generate("a" * (512 - room), raw=True)
            assert outcome(reply) == outcome(plain.generate("a" * (512 - room), raw=True))
            assert (len(reply.token_ids), reply.finish_reason) == (room, "length")


@pytest.mark.parametrize("size", [512, 600, 10**7])
def test_a_prompt_over_the_context_is_refused_with_both_numbers(plain, size):
    with pytest.raises(forerun.ForerunError, match=f"{size} .* 512 tokens"):
        plain.generate("a" * size, raw=True)


@pytest.mark.parametrize("ending", ["stop", "length", "cancel"])
def test_a_second_turn_equals_a_cold_run(tiny_target, whole, ending):
    settings = {"draft": tiny_target, "gamma": 5, "threads": 1}
    with forerun.load(tiny_target, **settings) as engine:
        if ending == "cancel":
            stream = engine.stream(PROMPT, **VARIED)
            assert next(stream).token_ids + next(stream).token_ids == whole.token_ids[:7]
            stream.close()
        else:
            limit = {"stop": whole.text[3]} if ending == "stop" else {"max_tokens": 4}
            engine.generate(PROMPT, **limit, **VARIED)
        engine.generate("A side request.", max_tokens=3)
        prompt = whole.prompt_token_ids + whole.token_ids[:4] + list(b"And then?")
        warm = engine.generate(prompt, max_tokens=31, logprobs=0)
    with forerun.load(tiny_target, **settings) as engine:
        cold = engine.generate(prompt, max_tokens=31, logprobs=0)
    assert outcome(warm) == outcome(cold)
    assert warm.stats.cached_tokens >= len(whole.prompt_token_ids) + 3 * (ending != "cancel")
    assert cold.stats.cached_tokens == 0
    assert warm.stats.accepted == warm.stats.drafted == 25  # so the draft's cache is right too
