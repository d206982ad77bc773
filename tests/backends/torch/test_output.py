"""Logits that stay on a device, with the processor standing in for it."""

import math

import numpy as np
import pytest
import torch

import forerun
from forerun.backends.interface import Output
from forerun.backends.torch import output
from forerun.backends.torch.model import TorchModel
from forerun.backends.torch.output import DeviceOutput
from tests.cases import slow
from tests.drafting import outcome
from tests.tiny import VOCAB_SIZE


@pytest.fixture
def transfers(monkeypatch):
    """The width of each array that comes back from the device."""
    widths, to_host = [], output.to_host
    monkeypatch.setattr(output, "to_host", lambda x: widths.append(x.shape[-1]) or to_host(x))
    return widths


def replies(target, draft, *, keeps_logits, **options):
    settings = {"backend": "torch", "draft": [draft, "recycle"], "gamma": 3, "threads": 1}
    with forerun.load(target, **settings) as engine:
        assert isinstance(engine._runtime.target, TorchModel)
        engine._runtime.target.keeps_logits = keeps_logits
        both = dict(engine.generate_many(["one", "and another"], max_tokens=24, **options))
    assert both[0].stats.accepted > 0
    return [outcome(both[index]) for index in range(2)]


def test_greedy_decoding_fetches_no_whole_row(tiny_target, tiny_draft, transfers):
    on_host = replies(tiny_target, tiny_draft, keeps_logits=False)
    assert replies(tiny_target, tiny_draft, keeps_logits=True) == on_host
    assert max(transfers) < 20


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "seed": 1},
        {"logprobs": 2},
        *slow(
            {"repetition_penalty": 2.0},
            {"logit_bias": {7: 4.0}},
            {"logit_bias": dict.fromkeys(range(0, 256, 2), -100.0)},
        ),
    ],
)
def test_other_rules_fetch_the_rows_that_they_need(tiny_target, tiny_draft, transfers, options):
    on_host, on_device = (
        replies(tiny_target, tiny_draft, keeps_logits=keeps, **options) for keeps in (False, True)
    )
    assert [reply[:3] for reply in on_device] == [reply[:3] for reply in on_host]
    assert 0 < transfers.count(VOCAB_SIZE) <= 2 * 24  # of refused rows, none


def test_a_summary_tells_what_the_rows_would():
    logits = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    logits[1, [30, 9]] = 9
    logits[2, 4], logits[3, 4], logits[4, 2:] = math.nan, math.inf, -math.inf
    device = DeviceOutput.of(logits, {})
    host = Output(logits.numpy())
    best = logits.argmax(1).tolist()
    assert [device.favourite(row) for row in range(6)] == [best[0], None, None, None, *best[4:]]
    for row in (0, 4, 5):
        assert [device.best(row, n) for n in (1, 8, 9)] == [host.best(row, n) for n in (1, 8, 9)]
    totals = [[each.log_total(row) for row in range(6)] for each in (device, host)]
    np.testing.assert_allclose(*totals, rtol=1e-6)
    part = device.part(slice(4, 6), {})
    assert part.favourite(1) == best[5]
    np.testing.assert_array_equal(part.logits, host.logits[4:])
