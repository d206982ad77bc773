from types import SimpleNamespace

import numpy as np
import pytest

from forerun.sampling.guess import Guess
from forerun.training.evaluation import Decoding, compare, replay, round_cost
from tests.drafting import Clock, assemble, costed
from tests.native import open_model


def test_replay_counts_kept_corrected_and_bonus_tokens():
    drafts = {
        0: [Guess(9, 1), Guess(1, 1, children=[Guess(2, 1)])],  # keeps 1 and 2; 3 is the bonus
        3: [Guess(4, 1, children=[Guess(9, 1)])],  # keeps 4; 5 is a correction
        5: [],
        6: [Guess(7, 1, children=[Guess(8, 1)])],  # the reply ends at 7
    }
    examples = [SimpleNamespace(reply=list(range(8))), SimpleNamespace(reply=[0])]
    counts = replay(examples, lambda places: [drafts[place] for _, place in places])
    assert counts == [Decoding(tokens=7, passes=4, tested=5, accepted=4), Decoding()]


def test_the_interval_is_paired_and_as_wide_as_the_normal_one():
    rng = np.random.default_rng(0)
    base, gains = rng.integers(10, 80, 400), rng.integers(0, 7, 400)
    acceptance, tokens_per_pass = compare(
        [Decoding(100, 50, 100, accepted) for accepted in base],
        [Decoding(100, 40, 100, accepted) for accepted in base + gains],
    )
    mean, margin = gains.mean() / 100, 1.96 * gains.std() / 100 / 400**0.5
    assert acceptance.before == pytest.approx(base.mean() / 100)
    assert acceptance.after - acceptance.before == pytest.approx(mean)
    assert [acceptance.low, acceptance.high] == pytest.approx(
        [mean - margin, mean + margin], abs=margin / 10
    )
    assert vars(tokens_per_pass) == {"before": 2, "after": 2.5, "low": 0.5, "high": 0.5}


def replies_of(*lengths):
    return [SimpleNamespace(prompt=np.int32([1, n]), reply=[0] * n) for n in lengths]


def test_a_round_costs_its_steps_and_its_pass(tiny_target, tiny_draft):
    clock = Clock()
    target = costed(open_model(tiny_target), clock, lambda rows: 1 + (rows - 1) / 4)
    draft = costed(open_model(tiny_draft), clock, lambda rows: 0.1)
    with assemble(tiny_target, target, draft, clock=clock) as runtime:
        # The last rounds of a reply have less room, and so fewer guesses.
        assert round_cost(runtime, replies_of(1, 40, 50, 60), 2) == pytest.approx(1.7, 0.04)
        assert round_cost(runtime, replies_of(1, 2, 3), 2) is None
