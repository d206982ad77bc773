from types import SimpleNamespace

import pytest

from forerun.cli import train
from forerun.training.evaluation import Change


@pytest.mark.parametrize(("after", "is_advised"), [(2.6, False), (3.1, True)])
def test_only_a_drafter_that_gained_is_advised(capsys, after, is_advised):
    change = Change(2.9, after, -0.4, 0.4)
    counts = [
        "training_prompts",
        "steps",
        "seconds",
        "held_out_prompts",
        "held_out_tokens",
        "gamma",
    ]
    report = SimpleNamespace(**dict.fromkeys(counts, 5), speedup=None, out="draft")
    report.acceptance = report.tokens_per_pass = change
    train._print(report, as_json=False)
    printed = capsys.readouterr().out
    assert ("Use it with" in printed, "worse" in printed) == (is_advised, not is_advised)
