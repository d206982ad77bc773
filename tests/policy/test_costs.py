import json
from pathlib import Path

import numpy as np
import pytest

from forerun.policy.costs import Attention, PassCosts, Seen

# (rows, milliseconds) of SmolLM2-1.7B's passes under `auto`, on two shared cores with AVX2.
RECORDED = json.loads(Path(__file__).with_name("recorded_passes.json").read_bytes())


def teach(costs, curve, counts):
    rng = np.random.default_rng(0)
    for rows in counts:
        costs.observe(rows, curve(rows) * rng.lognormal(0, 0.04))


def flat_to_4(rows):
    return max(1, rows / 4)


def test_the_curve_is_learnt_and_a_slower_machine_moves_all_of_it():
    costs, counts = PassCosts(), [1, 2, 4, 8, 16]
    teach(costs, flat_to_4, counts * 20)
    assert [costs(rows) for rows in counts] == pytest.approx([1, 1, 1, 2, 4], rel=0.08)
    teach(costs, lambda rows: 2, [4] * 12)
    assert costs(4) == pytest.approx(2, rel=0.08)
    assert 1.4 < costs(1) <= costs(4) and costs(16) > 1.4 * 4  # which no pass has shown


def test_one_stall_hardly_counts():
    costs = PassCosts()
    teach(costs, flat_to_4, [1, 4] * 20)
    costs.observe(4, 100.0)
    assert costs(4) < 1.35
    teach(costs, flat_to_4, [4] * 3)
    assert [costs(1), costs(4)] == pytest.approx([1, 1], rel=0.08)


def test_a_row_count_that_seemed_dear_is_tried_again():
    costs = PassCosts()
    teach(costs, lambda rows: 1 if rows == 1 else 8, [1, 4] * 20)
    teach(costs, lambda rows: 1, [1] * 100)
    assert costs(4) > 7
    teach(costs, lambda rows: 1, [1] * 400)
    assert costs(4) < 1.2


def test_the_last_cheap_row_count_is_found_between_two_that_are_known():
    def curve(rows):
        return np.interp(rows, [4, 6, 8], [1, 1.15, 1.7])

    costs = PassCosts()
    teach(costs, curve, [1, 4, 8] * 20)
    for _ in range(20):  # each guess is kept 85% of the time
        best = max(range(1, 9), key=lambda rows: (1 - 0.85**rows) / costs(rows))
        teach(costs, curve, [best])
    assert best == 6


@pytest.mark.parametrize(("noise", "stalls", "factor"), [(0.1, 0.03, 1.1), (0.5, 0.25, 1.9)])
def test_costs_stay_close_over_a_long_and_erratic_life(noise, stalls, factor):
    """A row takes 1, or 50 in a stall."""
    costs, rng, ratios = PassCosts(), np.random.default_rng(0), []
    for rows in rng.choice([1, 3, 5, 40, 64, 70, 90, 150], 3000).tolist():
        costs.observe(rows, rows * rng.lognormal(0, noise) * (50 if rng.random() < stalls else 1))
        assert costs(1) <= costs(192)
        ratios.append([costs(1), costs(64) / 64])
    assert np.exp(np.median(np.abs(np.log(ratios)))) < factor
    teach(costs, lambda rows: rows, [1, 4, 64] * 30)
    assert [costs(rows) for rows in (1, 4, 64)] == pytest.approx([1, 4, 64], rel=0.1)


@pytest.mark.parametrize("dtype", RECORDED)
def test_recorded_passes_are_predicted_better_than_by_the_last_one_like_them(dtype):
    costs, last, errors = PassCosts(), {}, []
    for rows, milliseconds in RECORDED[dtype]:
        if costs.measured and rows in last:
            errors.append(np.abs(np.log(np.array([costs(rows), last[rows]]) / milliseconds)))
        costs.observe(rows, milliseconds)
        last[rows] = milliseconds
    ours, naive = np.mean(errors, axis=0)
    assert ours < naive


@pytest.mark.parametrize("chunk", [1024, 256, 150])
def test_prompt_chunks_on_a_gpu_leave_the_cost_of_one_row_alone(chunk):
    costs = PassCosts()
    for rows, seconds in [(1, 0.020), (4, 0.020)] * 10 + [(chunk, 0.030)] * 8:
        costs.observe(rows, seconds)
    assert costs(1) == pytest.approx(0.020, rel=0.1)
    if chunk == 150:
        assert costs(chunk) == pytest.approx(0.030, rel=0.1)


def test_what_a_context_adds_is_learnt_and_kept_apart_from_the_weights():
    def seconds(rows, cached):
        return max(1, rows / 8) + np.hypot(cached / 8000, rows * cached / 30_000)

    costs, rng = PassCosts(attention=Attention(1 / 16_000, 1 / 60_000)), np.random.default_rng(0)
    for cached in (100, 4000, 100, 4000):
        for rows in [1, 4, 8, 16] * 8:
            costs.observe(
                rows, seconds(rows, cached) * rng.lognormal(0, 0.04), Seen(cached, cached)
            )
    for cached in (100, 2000, 4000):
        expected = costs.after(Seen(cached, cached))
        for rows in (1, 4, 16):
            assert expected(rows) == pytest.approx(seconds(rows, cached), rel=0.2)
