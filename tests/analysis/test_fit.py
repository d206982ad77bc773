import numpy as np
import pytest
from scipy import stats

from forerun.analysis.fit import goodness_of_fit, pool


def fit(groups, level=0.05, seed=0):
    cells = [pool(np.asarray(counts), *rest) for counts, *rest in groups]
    return goodness_of_fit(cells, level, np.random.default_rng(seed))


def test_full_cells_agree_with_the_chi_square_curve():
    counts, probs = [430, 290, 180, 100], np.array([0.4, 0.3, 0.2, 0.1])
    expected = stats.chisquare(counts, 1000 * probs)
    result = fit([(counts, probs)], level=0.0001)
    assert result.chi_square == pytest.approx(expected.statistic)
    assert result.degrees_of_freedom == 3
    assert result.p_value == pytest.approx(expected.pvalue, abs=0.007)


def test_a_sparse_cell_gets_its_exact_tail():
    # The chi-square curve would call two draws of this rare token a one-in-a-billion event.
    result = fit([([98, 2], [0.999, 0.001])], level=0.0001)
    assert result.p_value == pytest.approx(stats.binom.sf(1, 100, 0.001), abs=0.0012)


def test_false_alarms_keep_to_the_level_with_sparse_cells():
    random = np.random.default_rng(1)
    targets = random.dirichlet(np.full(30, 0.1), size=4)
    draws = list(zip([10, 12, 40, 200], targets, strict=True))
    p_values = [
        fit([(random.multinomial(n, probs), probs) for n, probs in draws], seed=seed).p_value
        for seed in range(600)
    ]
    low, high = stats.binom.interval(0.999, 600, 0.05)
    assert low <= np.count_nonzero(np.array(p_values) <= 0.05) <= high


@pytest.mark.parametrize(("share", "least", "most"), [(1, 0.92, 1), (0.5, 0, 0.6)])
def test_the_stated_bias_is_where_it_starts_to_be_caught(share, least, most):
    # Scaling half of the probability up and half down hides a bias best.
    random = np.random.default_rng(2)
    probs, direction = np.array([0.3, 0.2, 0.3, 0.15, 0.05]), np.array([1, 1, -1, -1, -1])
    sizes = [800, 150, 50]
    bias = fit([(random.multinomial(n, probs), probs) for n in sizes], 0.01).missable_bias
    biased = probs * (1 + 2 * share * bias * direction)
    assert abs(biased - probs).sum() / 2 == pytest.approx(share * bias)
    caught = [
        fit([(random.multinomial(n, biased), probs) for n in sizes], 0.01, seed).p_value <= 0.01
        for seed in range(200)
    ]
    assert least <= np.mean(caught) <= most


def test_rare_tokens_share_a_cell_that_is_still_tested():
    counts, probs = np.array([10, 60, 30, 0]), [0.001, 0.997, 0.002, 0]
    cells = pool(counts, probs)
    assert cells.probs.tolist() == pytest.approx([0.997, 0.003])
    assert cells.counts.tolist() == [60, 40]
    assert fit([(counts, probs)]).p_value <= 0.01


def test_one_impossible_token_is_enough():
    counts, probs = np.array([500, 499, 1]), [0.5, 0.5, 0]
    assert pool(counts, probs).impossible.tolist() == [2]
    assert fit([(counts, probs)]).p_value == 0


def test_rounding_is_forgiven_and_counted_as_missable():
    probs, nearby = [0.6, 0.4, 0], [[0.55, 0.45, 0], [0.6, 0, 0.4]]
    rounded = fit([([6000, 0, 4000], probs, nearby)])
    assert rounded.p_value == 1
    assert rounded.missable_bias > 0.4
    assert fit([([4000, 6000, 0], probs, nearby)]).p_value <= 0.01


def test_no_samples_show_nothing():
    result = fit([])
    assert (result.p_value, result.degrees_of_freedom, result.missable_bias) == (1, 0, 1)
