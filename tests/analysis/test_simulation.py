import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from forerun import ForerunError, theory
from forerun.analysis.theory.simulation import simulate
from forerun.sampling import acceptance

SETUP = {"vocab_size": 20, "draft_scale": 0.7, "gamma": 5, "samples": 20_000, "seed": 0}


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    vocab_size=st.integers(2, 300),
    draft_scale=st.floats(-1, 3),
    gamma=st.integers(1, 8),
    seed=st.integers(0, 2**32),
)
def test_it_follows_the_formulas_within_sampling_error(vocab_size, draft_scale, gamma, seed):
    result = simulate(
        vocab_size=vocab_size, draft_scale=draft_scale, gamma=gamma, samples=3000, seed=seed
    )
    pmf = theory.accepted_length_pmf(result.alpha, gamma)
    mean = theory.expected_tokens(result.alpha, gamma)
    deviation = np.sqrt(pmf @ (np.arange(1, gamma + 2) - mean) ** 2 / result.rounds)
    assert abs(result.tokens_per_round - mean) <= 5 * deviation + gamma / result.rounds
    for counts, probs in ((result.kept, pmf), (result.counts, result.target)):
        low, high = stats.binom.interval(1 - 1e-7, counts.sum(), probs)
        assert ((low <= counts) & (counts <= high)).all()


def test_the_distributions_and_distances_are_as_described():
    result = simulate(**SETUP | {"vocab_size": 1000})
    logits = np.log(result.target)
    assert logits.std() == pytest.approx(2, abs=0.15)
    assert np.polyfit(logits, np.log(result.draft), 1)[0] == pytest.approx(0.7)
    assert result.counts.sum() == 20_000
    assert result.output.largest_error == abs(result.counts / 20_000 - result.target).max()
    assert result.output.kl_divergence == pytest.approx(stats.entropy(result.counts, result.target))
    assert result.output.fit.p_value > 0.001


def test_an_equal_draft_is_always_kept():
    assert simulate(**SETUP | {"draft_scale": 1, "samples": 600}).kept.tolist() == [0] * 5 + [100]


def test_a_fault_in_the_engines_rule_shows(monkeypatch):
    monkeypatch.setattr(acceptance, "after_refusal", lambda p, q, x: p)
    result = simulate(**SETUP)
    assert result.output.fit.p_value <= 0.001 < result.direct.fit.p_value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 1}, "--vocab-size must be from 2"),
        ({"draft_scale": float("nan")}, "--draft-scale"),
        ({"gamma": 0}, "--gamma must be from 1 to 64"),
        ({"samples": 10**12}, "--samples must be from 1"),
        ({"samples": 10**7, "vocab_size": 100_000}, "at most 166,666"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_limits(change, message):
    with pytest.raises(ForerunError, match=message):
        simulate(**SETUP | change)
