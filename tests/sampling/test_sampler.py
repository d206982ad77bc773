import numpy as np
import pytest
import torch
import transformers

from forerun.errors import RequestError
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler


@pytest.mark.parametrize("top_k", [0, 1, 7, 200, 500])
@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.3, 0.0])
@pytest.mark.parametrize("min_p", [0.0, 0.15])
def test_filters_match_transformers(top_k, top_p, min_p):
    logits = np.random.default_rng(top_k).standard_normal(300, np.float32) * 2
    history = np.argsort(-logits)[[0, 2, 290]].tolist()
    params = SamplingParams(
        temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=1.3
    )
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(top_k or 300),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = processors(torch.tensor([history]), torch.tensor(logits[None])).softmax(-1)[0]
    actual = Sampler(params, history[:2]).probs(logits, history[2:])
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-5)


def test_presence_and_frequency_count_the_reply_and_the_path_but_not_the_prompt():
    params = SamplingParams(presence_penalty=1, frequency_penalty=0.25, logit_bias={3: 5})
    sampler, logits = Sampler(params, [0]), np.zeros(4, np.float32)
    sampler.push(1)
    assert sampler.scores(logits, [1, 2]).tolist() == [0, -1.5, -1.25, 5]
    assert sampler.scores(logits).tolist() == [0, -1.25, 0, 5]
    assert not logits.any()


def test_seeded_picks_follow_the_distribution_and_differ_by_position_and_choice():
    probs = np.float32([0.5, 0.3, 0.2])

    def picks(seed, choice):
        sampler = Sampler(SamplingParams(temperature=1, seed=seed), [0], choice=choice)
        for _ in range(10_000):
            sampler.push(token := sampler.pick(np.log(probs)))
            yield token

    first = list(picks(0, 0))
    np.testing.assert_allclose(np.bincount(first) / len(first), probs, atol=0.015)
    assert first == list(picks(0, 0))
    for other in (picks(1, 0), picks(0, 1)):
        assert np.mean(np.equal(first, list(other))) == pytest.approx(probs @ probs, abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"top_k": -2},
        {"min_p": True},
        {"repetition_penalty": 0},
        {"seed": 1.5},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: float("inf")}},
        {"logit_bias": [1]},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        SamplingParams(**options)
