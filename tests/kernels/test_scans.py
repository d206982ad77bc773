import numpy as np
import pytest

from forerun import _kernels
from forerun.backends.native.matrix import multiply, pack
from tests.native import assert_same_bits, instruction_set


@pytest.mark.parametrize("size", [1, 5, 64, 1001, 20_001])
def test_softmax_is_accurate_and_the_same_on_every_path(size):
    scores = np.random.default_rng(size).standard_normal(size, np.float32) * 8
    scores[1::7] = -np.inf
    exact = np.exp((scores - scores.max()).astype(np.float64) / 2)
    probs = _kernels.softmax(scores, 2.0)
    np.testing.assert_allclose(probs, exact / exact.sum(), rtol=1e-6)
    for name in _kernels.instruction_sets():
        with instruction_set(name):
            assert_same_bits(_kernels.softmax(scores, 2.0), probs)


@pytest.mark.parametrize("scores", [[0, np.nan], [np.inf, 0], [-np.inf] * 3, []])
def test_softmax_refuses_scores_without_a_distribution(scores):
    with pytest.raises(FloatingPointError):
        _kernels.softmax(np.float32(scores), 1.0)


def test_a_vanishing_temperature_is_greedy():
    assert _kernels.softmax(np.float32([1, 3, 2]), 1e-300).tolist() == [0, 1, 0]


def test_top_ranks_as_a_stable_sort_does():
    probs = np.random.default_rng(0).integers(0, 50, 500).astype(np.float32)
    assert _kernels.top(probs, 30)[0] == np.argsort(-probs, kind="stable")[:30].tolist()
    assert _kernels.top(np.float32([0, 0.5, 0]), 3) == ([1], [0.5])
    assert _kernels.top(np.float32([-2, -np.inf, -1, 0]), 4, -np.inf) == ([3, 2, 0], [0, -1, -2])


def test_draw_inverts_the_running_sum_and_skips_zeros():
    probs = np.zeros(300, np.float32)
    probs[[70, 71, 250]] = 0.25, 0.25, 0.5
    uniforms = [0, 0.2499, 0.25, 0.4999, 0.5, np.nextafter(1, 0)]
    assert [_kernels.draw(probs, u) for u in uniforms] == [70, 70, 71, 71, 250, 250]


def test_the_winner_of_a_race_is_a_draw():
    probs = np.zeros(200, np.float32)
    probs[[0, 1, 90, 199]] = 0.5, 0.3, 0.19, 0.01
    keys = np.random.default_rng(0).integers(2**63, size=40_000).tolist()
    counts = np.bincount([_kernels.race(probs, key, 1)[0][0] for key in keys], minlength=200)
    expected = probs * len(keys)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_the_shortcut_in_a_race_loses_no_leader():
    probs = np.random.default_rng(0).dirichlet(np.ones(1000)).astype(np.float32)
    for key in range(20):
        assert _kernels.race(probs, key, 3)[0] == _kernels.race(probs, key, 1000)[0][:3]


def test_the_log_total_is_accurate_and_nan_without_a_distribution():
    scores = np.random.default_rng(0).standard_normal(20_001, np.float32) * 8
    scores[:9000] = -np.inf  # more than one task's part
    exact = np.logaddexp.reduce(scores.astype(np.float64))
    assert _kernels.log_total(scores) == pytest.approx(exact, abs=1e-5)
    for hopeless in ([0, np.nan], [np.inf, 0], [-np.inf] * 3):
        assert np.isnan(_kernels.log_total(np.float32(hopeless)))


def test_scans_of_a_large_vocabulary_are_the_same_on_any_number_of_threads():
    scores = np.random.default_rng(0).integers(0, 40, 150_001).astype(np.float32)  # many ties
    results = []
    for threads in (1, 3, 16, 64):
        ones = np.ones((1, 32), np.float32)
        multiply(pack(ones, "f32"), ones, threads)  # scans use the threads of the last pass
        probs = _kernels.softmax(scores, 3.0)
        leaders = _kernels.top(probs, 50), _kernels.race(probs, 7, 5)
        results.append((probs.tobytes(), _kernels.log_total(scores), leaders))
    assert results[1:] == results[:-1]
    assert leaders[0][0] == np.argsort(-scores, kind="stable")[:50].tolist()
