"""Log-probabilities of a prompt, and requests that must run cold."""

from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.backends import prefill
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from tests.native import open_model, random_tokens, score

PROMPT = list(random_tokens(50))


@pytest.mark.parametrize("chunk", [7, 49, 192])
@pytest.mark.parametrize("max_tokens", [0, 9])
def test_a_prompt_is_scored_whole_beside_other_requests_and_a_kept_prefix(
    monkeypatch, tiny_target, tiny_draft, chunk, max_tokens
):
    monkeypatch.setattr(prefill, "CPU_CHUNK", chunk)
    logits = score(open_model(tiny_target, "f32"), PROMPT).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    with forerun.load(tiny_target, draft=tiny_draft, gamma=3, threads=1) as engine:
        runtime = engine._runtime
        usual = runtime.prepare(PROMPT, Options(max_tokens=9, logprobs=2))
        reply = runtime.finish(usual).reply
        scored = replace(usual, scores_prompt=True, max_tokens=max_tokens)
        events = dict(runtime.run_many([usual, scored, scored]))
    assert events[0].prompt_logprobs == []
    for event in events[1], events[2]:
        scores = event.prompt_logprobs
        assert [each.token_id for each in scores] == PROMPT[1:]
        assert [each.top[0].token_id for each in scores] == expected[:-1].argmax(1).tolist()
        given = [each.logprob for each in scores]
        np.testing.assert_allclose(given, expected[range(49), PROMPT[1:]], atol=1e-5)
        assert event.reply.logprobs == reply.logprobs[:max_tokens]
        assert event.reply.stats.completion_tokens == max_tokens


@pytest.mark.parametrize("draft", ["lookup", "recycle"])
def test_a_cold_request_gains_nothing_from_earlier_ones(tiny_target, draft):
    settings = Settings(model=tiny_target, draft=(draft,), gamma=3, threads=1, share_replies=True)
    with load_runtime(settings) as runtime:
        request = runtime.prepare("Hello", Options(max_tokens=40))
        _, warm, cold = (
            runtime.finish(replace(request, cold=cold)).reply.stats for cold in (False, False, True)
        )
    assert warm.cached_tokens > cold.cached_tokens == 0
    assert warm.accepted > cold.accepted
