from functools import partial

import numpy as np
import pytest

from forerun.settings import Settings
from forerun.training import timing
from forerun.training.replies import Example
from tests.drafting import Clock, assemble, costed
from tests.native import open_model


def examples(*lengths):
    return [Example(np.int32([1, n]), np.zeros(n, np.int32), None, None, None) for n in lengths]


def test_a_round_costs_its_steps_and_its_pass(tiny_target, tiny_draft, monkeypatch):
    clock = Clock()
    target = costed(open_model(tiny_target), clock, lambda rows: 1 + (rows - 1) / 4)
    draft = costed(open_model(tiny_draft), clock, lambda rows: 0.1)
    runtime = partial(assemble, tiny_target, target, draft, clock=clock)
    monkeypatch.setattr(timing, "load_runtime", lambda settings: runtime())
    # The last rounds of a reply have less room, and so fewer guesses.
    assert timing.round_cost(Settings(gamma=2), examples(1, 40, 50, 60)) == pytest.approx(1.7, 0.04)


def test_replies_too_short_to_time_give_no_figure():
    assert timing.round_cost(Settings(gamma=2), examples(1, 2, 3)) is None
