from fractions import Fraction

import numpy as np
import pytest

from forerun import ForerunError, theory


def exact_speedup(alpha, gamma, cost):
    return sum(alpha**k for k in range(gamma + 1)) / (gamma * cost + 1)


def test_worked_examples():
    assert round(theory.expected_tokens(0.7, 5), 2) == 2.94
    assert theory.best_gamma(0.7, 0.1) == 4
    assert round(theory.speedup(0.7, 4, 0.1), 2) == 1.98


@pytest.mark.parametrize(
    ("alpha", "gamma", "operations", "speedup"),
    [(0.6, 2, 1.53, 1.96), (0.8, 5, 1.63, 3.69), (0.9, 10, 1.60, 6.86)],
)
def test_table_1_of_leviathan_et_al(alpha, gamma, operations, speedup):
    assert round(theory.operations(alpha, gamma, 0), 2) == operations
    assert round(theory.speedup(alpha, gamma, 0), 2) == speedup


def test_the_drafts_own_arithmetic_counts():
    assert theory.operations(0.5, 2, 0.25) == pytest.approx((0.5 + 3) / 1.75)


def test_the_ends_are_exact():
    assert theory.expected_tokens([0, 1], 7).tolist() == [1, 8]
    assert theory.expected_tokens([0, 0.3, 0.5, 1], 0).tolist() == [1, 1, 1, 1]
    assert theory.speedup([0, 1], 4, 0.25).tolist() == [0.5, 2.5]
    assert theory.operations([0, 1], 3, 0).tolist() == [4, 1]
    assert theory.accepted_length_pmf([0, 1], 2).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_no_digits_are_lost_near_one():
    alpha = 1 - 1e-13
    exact = float(exact_speedup(Fraction(alpha), 9, 0))
    assert theory.expected_tokens(alpha, 9) == pytest.approx(exact, rel=1e-14)


def test_lengths_are_a_distribution_with_the_expected_mean():
    alpha, gamma = np.linspace(0, 1, 11)[:, None], np.array([0, 1, 5, 12])
    pmf = theory.accepted_length_pmf(alpha, gamma)
    assert pmf.shape == (11, 4, 13)
    np.testing.assert_allclose(pmf.sum(axis=-1), 1)
    np.testing.assert_allclose(pmf @ np.arange(1, 14), theory.expected_tokens(alpha, gamma))
    assert theory.accepted_length_pmf(0.5, 2).tolist() == [0.5, 0.25, 0.25]


def test_best_gamma_equals_a_search_in_exact_arithmetic():
    # The grid has ties: alpha = c, and alpha = 1/2 with c = 1/5.
    grid = [Fraction(n, 10) for n in range(11)]
    costs = [*grid, Fraction(1, 100), Fraction(3, 2)]
    exact = [
        [max(range(21), key=lambda gamma: exact_speedup(alpha, gamma, cost)) for cost in costs]
        for alpha in grid
    ]
    found = theory.best_gamma(np.array(grid, float)[:, None], np.array(costs, float), max_gamma=20)
    assert found.tolist() == exact


def test_a_free_draft_runs_to_the_limit():
    assert theory.best_gamma([0, 1e-9, 0.5, 1], 0).tolist() == [0, 64, 64, 64]
    assert theory.best_gamma(0.9, 0, max_gamma=0) == 0


def test_scalars_give_python_numbers():
    assert type(theory.speedup(0.7, 4, 0.1)) is float
    assert type(theory.acceptance_rate([1, 0], [0.5, 0.5])) is float
    assert type(theory.best_gamma(0.7, 0.1)) is int


def test_acceptance_and_residual():
    p, q = [0.45, 0.45, 0.10], [0.02, 0.38, 0.60]
    assert theory.acceptance_rate(p, q) == pytest.approx(0.5)
    np.testing.assert_allclose(theory.residual(p, q), [0.86, 0.14, 0])
    assert theory.acceptance_rate([0.1] * 10, [0.1] * 10) == 1
    assert theory.acceptance_rate([0.3, 0.7, 0], [0, 0, 1]) == 0
    np.testing.assert_allclose(theory.residual(p, p), p)


def test_kept_and_redrawn_tokens_add_up_to_the_target():
    random = np.random.default_rng(0)
    p, q = random.dirichlet(np.ones(9), size=50), random.dirichlet(np.ones(9))
    refused = 1 - theory.acceptance_rate(p, q)
    np.testing.assert_allclose(np.minimum(p, q) + refused[:, None] * theory.residual(p, q), p)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.expected_tokens, (1.01, 3), "alpha must be a number from 0 to 1, not 1.01"),
        (theory.expected_tokens, ([0.5, np.nan], 3), "alpha .* not nan"),
        (theory.expected_tokens, ("0.5", 3), "alpha must be a number"),
        (theory.expected_tokens, (0.5, 2.5), "gamma must be a whole number .* not 2.5"),
        (theory.expected_tokens, ([0.1, 0.2], [1, 2, 3]), "broadcast"),
        (theory.accepted_length_pmf, (0.5, -1), "gamma"),
        (theory.accepted_length_pmf, (0.5, 10**12), "gamma"),
        (theory.speedup, (0.5, 3, -0.1), "cost_ratio"),
        (theory.best_gamma, (0.5, np.inf), "cost_ratio"),
        (theory.operations, (0.5, 3, None), "ops_ratio"),
        (theory.acceptance_rate, ([0.5, 0.4], [0.5, 0.5]), "p must be .* sum to 1"),
        (theory.acceptance_rate, (1, 1), "last axis"),
        (theory.residual, ([0.5, 0.5], [1.5, -0.5]), "q must be probabilities"),
        (theory.residual, ([0.5, 0.5], [1]), "same tokens"),
        (theory.residual, ([[1], [0.5, 0.5]], [1]), "rows of one length"),
    ],
)
def test_values_out_of_range_are_refused(function, arguments, message):
    with pytest.raises(ForerunError, match=message):
        function(*arguments)
