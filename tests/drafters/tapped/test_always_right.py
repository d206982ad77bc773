"""Drafters that cannot be wrong are kept every time, unless something is off by one."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

import forerun
from forerun.drafters.tapped import shortlist
from forerun.engine.speculator import Speculator
from forerun.models.spec import FINAL
from forerun.requests.options import Options
from tests.cases import slow_after
from tests.drafters.tapped import clockwork
from tests.drafters.tapped.clockwork import KINDS, text
from tests.tiny import save_tensors

GAMMA, ROUNDS = 4, 9
LENGTH = 1 + ROUNDS * (GAMMA + 1)


@pytest.fixture(scope="module")
def clocks(tmp_path_factory):
    return cache(lambda kind: clockwork.make_pair(tmp_path_factory.mktemp(kind), kind))


def load(target, draft, **settings):
    return forerun.load(target, draft=draft, **{"gamma": GAMMA, "threads": 1} | settings)


def kept_share(reply):
    prompt = reply.prompt_token_ids
    assert reply.token_ids == text(len(prompt) + LENGTH, start_of(prompt))[len(prompt) :]
    assert reply.stats.drafted >= ROUNDS * GAMMA
    return reply.stats.accepted / reply.stats.drafted


def start_of(prompt):
    return clockwork.IDS.tolist().index(prompt[0])


@pytest.mark.parametrize(
    ("kind", "backend"),
    slow_after(
        len(KINDS),
        [(k, b) for b in ("native", "torch") for k in KINDS if (k, b) != ("mtp", "torch")],
    ),
)
def test_every_guess_is_kept_alone_in_a_batch_and_on_a_reused_prefix(clocks, kind, backend):
    with load(*clocks(kind), backend=backend) as engine:
        first = engine.generate(text(210), max_tokens=LENGTH)  # which is more than one chunk
        prompts = [text(9 + 7 * start, start) for start in range(1, 5)]
        batch = [reply for _, reply in engine.generate_many(prompts, max_tokens=LENGTH)]
        # These go on right where the first reply ended, a little later, and inside its prompt.
        later = [engine.generate(text(n), max_tokens=LENGTH) for n in (210 + LENGTH, 305, 210)]
    assert [kept_share(reply) for reply in (first, *batch, *later)] == [1] * 8
    assert min(reply.stats.cached_tokens for reply in later[:2]) > 210


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 1}, {"temperature": 0.3}])
def test_the_policy_uses_them_beside_lookup(clocks, kind, options):
    target, draft = clocks(kind)
    with load(target, [draft, "lookup"], gamma=3) as engine:
        reply = engine.generate(text(10), max_tokens=41, **options)
    assert (reply.token_ids, reply.stats.target_passes) == (text(51)[10:], 10)


@pytest.mark.parametrize("kind", ["eagle3", "dspark", "mtp"])
def test_after_a_prefix_that_it_never_saw_it_starts_anew(clocks, kind):
    with load(*clocks(kind)) as engine:
        runtime = engine._runtime
        runtime.finish(replace(runtime.prepare(text(60), Options(max_tokens=1)), gamma=0))
        reply = engine.generate(text(70), max_tokens=LENGTH)
    assert reply.stats.cached_tokens >= 59
    assert kept_share(reply) == 1


@pytest.mark.parametrize("kind", ["mtp", "medusa"])
def test_a_shortlist_holds_the_tokens_of_the_prompt(clocks, kind, monkeypatch):
    monkeypatch.setattr(shortlist, "common_size", lambda size: 8)
    with load(*clocks(kind)) as engine:
        assert kept_share(engine.generate(text(30), max_tokens=LENGTH)) == 1
        assert 0 < kept_share(engine.generate(text(8, 1), max_tokens=LENGTH)) < 1


def assert_often_wrong(engine):
    assert kept_share(engine.generate(text(20), max_tokens=LENGTH)) < 0.6


@pytest.mark.parametrize("kind", slow_after(1, KINDS))
def test_a_tap_moved_by_one_is_noticed(clocks, kind):
    with load(*clocks(kind)) as engine:
        (drafter,), depth = engine._runtime.drafters, engine._runtime.target.info.num_layers
        taps = list(drafter.taps)
        for index, tap in enumerate(taps):
            for moved in [depth] if tap == FINAL else [tap - 1, tap + 1]:
                drafter.taps = [*taps[:index], moved, *taps[index + 1 :]]
                engine._runtime.forget()
                assert_often_wrong(engine)


@pytest.mark.parametrize("kind", KINDS)
def test_a_position_moved_by_one_is_noticed(clocks, kind, monkeypatch):
    hand_over, last = Speculator._hand_over, {}

    def late(speculator, round_, drafter, job, states):
        """Each token gets the states of the one before."""
        moved = {
            tap: np.vstack([last.get(tap, rows[0]), rows[:-1]]) for tap, rows in states.items()
        }
        last.update({tap: rows[-1] for tap, rows in states.items()})
        hand_over(speculator, round_, drafter, job, moved)

    monkeypatch.setattr(Speculator, "_hand_over", late)
    with load(*clocks(kind)) as engine:
        assert_often_wrong(engine)


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark"])
def test_an_offset_moved_by_one_is_noticed(clocks, kind, tmp_path):
    target, draft = clocks(kind)
    tensors = load_file(draft / "model.safetensors")
    tensors["d2t"] = tensors["d2t"] + 1
    save_tensors(shutil.copytree(draft, tmp_path / "moved") / "model.safetensors", tensors)
    with load(target, tmp_path / "moved") as engine:
        assert_often_wrong(engine)
