import json
from pathlib import Path

import numpy as np
import pytest

from forerun.policy import costs as costs_module
from forerun.policy.costs import Attention, PassCosts, Seen

# (rows, milliseconds) of SmolLM2-1.7B's passes under `auto`, on two shared cores with AVX2.
RECORDED = json.loads(Path(__file__).with_name("recorded_passes.json").read_bytes())


def test_costs_keep_their_shape_when_the_machine_halves_its_speed():
    costs, rng, curve = PassCosts(), np.random.default_rng(0), lambda rows: max(1, rows / 4)
    for level, counts in ((1, [1, 2, 4, 8, 16] * 20), (2, [4] * 12)):
        for rows in counts:
            costs.age()
            costs.observe(rows, level * curve(rows) * rng.lognormal(0, 0.04))
    costs.observe(4, 100.0)  # one stall
    for _ in range(3):
        costs.observe(4, 2.0)
    for rows in (1, 2, 4, 8, 16):
        assert costs(rows) == pytest.approx(2 * curve(rows), rel=0.12)


def life(costs, passes, noise, stalls):
    """By what factor the estimates are off after each pass. A row takes 1, or 50 in a stall."""
    rng, ratios = np.random.default_rng(0), []
    for rows in rng.choice([1, 3, 5, 40, 64, 70, 90, 150], passes).tolist():
        costs.age()
        costs.observe(rows, rows * rng.lognormal(0, noise) * (50 if rng.random() < stalls else 1))
        assert costs(1) <= costs(192)
        ratios.append([costs(1), costs(64) / 64])
    return np.exp(np.abs(np.log(ratios)))


def is_sound_in_an_erratic_life(costs, passes):
    errors = life(costs, passes, noise=0.5, stalls=0.25)
    return np.median(errors) < 4 and errors.max() < 2e4


def is_close_in_a_noisy_life(costs):
    errors = life(costs, 2000, noise=0.1, stalls=0.03)
    return np.median(errors) < 1.15 and np.quantile(errors, 0.98) < 3


def test_costs_stay_sound_over_a_long_and_erratic_life():
    costs = PassCosts()
    assert is_sound_in_an_erratic_life(costs, 20_000)
    for rows in [1, 4, 64] * 30:
        costs.age()
        costs.observe(rows, rows)
    assert [costs(rows) for rows in (1, 4, 64)] == pytest.approx([1, 4, 64], rel=0.2)
    assert is_close_in_a_noisy_life(costs)


def test_those_checks_fail_without_the_guards(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(costs_module, "_LEEWAY", np.inf)
        assert not is_sound_in_an_erratic_life(PassCosts(), 3000)
    monkeypatch.setattr(costs_module, "_SUSPECT", np.inf)
    assert not is_close_in_a_noisy_life(PassCosts())


@pytest.mark.parametrize(("dtype", "error"), [("q8", 0.05), ("q4", 0.07)])
def test_recorded_passes_are_predicted(dtype, error):
    costs, errors = PassCosts(), []
    for rows, milliseconds in RECORDED[dtype]:
        if costs.measured and rows <= 64:
            errors.append(abs(np.log(costs(rows) / milliseconds)))
        costs.age()
        costs.observe(rows, milliseconds)
    assert np.mean(errors) < error


@pytest.mark.parametrize("chunk", [1024, 256, 150])
def test_prompt_chunks_on_a_gpu_leave_the_cost_of_one_row_alone(chunk):
    costs = PassCosts()
    for rows, seconds in [(1, 0.020), (4, 0.020)] * 10 + [(chunk, 0.030)] * 8:
        costs.age()
        costs.observe(rows, seconds)
    assert costs(1) == pytest.approx(0.020, rel=0.1)
    if chunk == 150:
        assert costs(chunk) == pytest.approx(0.030, rel=0.1)


def test_what_a_context_adds_is_learnt_and_kept_apart_from_the_weights():
    def seconds(rows, cached):
        return max(1, rows / 8) + np.hypot(cached / 8000, rows * cached / 30_000)

    costs, rng = PassCosts(attention=Attention(1 / 16_000, 1 / 15_000)), np.random.default_rng(0)
    for cached in (100, 4000, 100, 4000):
        for rows in [1, 4, 8, 16] * 8:
            costs.age()
            costs.observe(
                rows, seconds(rows, cached) * rng.lognormal(0, 0.04), Seen(cached, cached)
            )
    for cached in (100, 2000, 8000):
        expected = costs.after(Seen(cached, cached))
        for rows in (1, 4, 16):
            assert expected(rows) == pytest.approx(seconds(rows, cached), rel=0.15)
