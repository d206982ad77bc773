import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from forerun import ForerunError, theory
from forerun.analysis.simulation import Experiment, simulate
from forerun.sampling import acceptance

SETUP = {"vocab_size": 20, "draft_scale": 0.7, "gamma": 5, "samples": 20_000, "seed": 0}


def run(**changes):
    return simulate(Experiment(**SETUP | changes))


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    vocab_size=st.integers(2, 300),
    draft_scale=st.floats(-1, 3),
    gamma=st.integers(1, 8),
    seed=st.integers(0, 2**32),
)
def test_it_follows_the_formulas_within_sampling_error(vocab_size, draft_scale, gamma, seed):
    result = run(
        vocab_size=vocab_size, draft_scale=draft_scale, gamma=gamma, samples=3000, seed=seed
    )
    alpha = theory.acceptance_rate(result.target, result.draft)
    pmf, mean = theory.accepted_length_pmf(alpha, gamma), theory.expected_tokens(alpha, gamma)
    np.testing.assert_array_equal(result.accepted_length_pmf.predicted, pmf)
    deviation = np.sqrt(pmf @ (np.arange(1, gamma + 2) - mean) ** 2 / result.rounds)
    assert abs(result.tokens_per_round.measured - mean) <= 5 * deviation + gamma / result.rounds
    kept = np.rint(result.accepted_length_pmf.measured * result.rounds)
    for counts, probs in ((kept, pmf), (result.counts, result.target)):
        low, high = stats.binom.interval(1 - 1e-7, counts.sum(), probs)
        assert ((low <= counts) & (counts <= high)).all()


def test_the_distributions_and_distances_are_as_described():
    result = run(vocab_size=1000)
    logits = np.log(result.target)
    assert logits.std() == pytest.approx(2, abs=0.15)
    assert np.polyfit(logits, np.log(result.draft), 1)[0] == pytest.approx(0.7)
    assert result.counts.sum() == 20_000
    assert result.output.largest_error == abs(result.counts / 20_000 - result.target).max()
    assert result.output.kl_divergence == pytest.approx(stats.entropy(result.counts, result.target))
    assert result.output.fit.p_value > 0.001


def test_an_equal_draft_is_always_kept():
    result = run(draft_scale=1, samples=600)
    assert (result.rounds, result.accepted_length_pmf.measured.tolist()) == (100, [0] * 5 + [1])


def test_a_fault_in_the_engines_rule_shows(monkeypatch):
    monkeypatch.setattr(acceptance, "after_refusal", lambda p, q, x: p)
    result = run()
    assert result.output.fit.p_value <= 0.001 < result.direct.fit.p_value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 1}, "vocab_size must be a whole number from 2"),
        ({"draft_scale": float("nan")}, "draft_scale"),
        ({"gamma": 0}, "gamma .* from 1 to 64"),
        ({"samples": 10**12}, "samples .* from 1"),
        ({"samples": 10**7, "vocab_size": 100_000}, "at most 166,666"),
        ({"seed": -1}, "seed"),
    ],
)
def test_limits(change, message):
    with pytest.raises(ForerunError, match=message):
        run(**change)
