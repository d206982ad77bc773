"""What the policy spends on these drafters, on a clock that only injected costs move."""

from dataclasses import replace

import pytest

from forerun.backends.native.recorder import Recorder
from forerun.checkpoint.source import open_checkpoint
from forerun.loading.draft_loader import load_drafters
from forerun.loading.drafters import Target
from forerun.requests.options import Options
from forerun.settings import Settings
from tests.cases import slow_after
from tests.drafters.tapped import clockwork
from tests.drafting import Clock, assemble, costed
from tests.native import open_model, random_tokens

STEP = {"eagle3": 0.03, "dspark": 0.2}  # in passes of one row


def pass_cost(rows):
    return max(1, rows / 6)


@pytest.fixture
def timed(monkeypatch):
    """Makes a function that times requests with a drafter whose reading costs `share` more."""

    def make(folder, draft, share):
        clock, checkpoint = Clock(), open_checkpoint(folder)
        settings, model = Settings(draft=[draft]), open_model(folder)
        target = Target.of(checkpoint, checkpoint.codec(), settings)
        (drafter,) = load_drafters(settings, target, model, 1)
        step, size = STEP[drafter.name], model.info.pass_bytes()
        # It claims to read cheaply, whatever the truth.
        drafter.traits = replace(drafter.traits, step_bytes=step * size, prefill_share=0.02)

        def run(ops, parts, *inputs, real=Recorder.run, **options):
            if cost := {drafter.guessing: step, drafter.reading: share}.get(ops):
                clock.now += cost * pass_cost(len(inputs[0]))
            return real(ops, parts, *inputs, **options)

        monkeypatch.setattr(Recorder, "run", run)
        runtime = assemble(folder, costed(model, clock, pass_cost), None, [drafter], clock)

        def seconds(prompts, gamma=None, **options):
            start = clock.now
            for prompt in prompts:
                runtime.forget()
                runtime.finish(replace(runtime.prepare(prompt, Options(**options)), gamma=gamma))
            return clock.now - start

        seconds.runtime = runtime
        return seconds

    return make


@pytest.mark.parametrize(
    ("name", "length", "reply", "options"),
    slow_after(
        1,
        [
            ("eagle3 original", 400, 64, {}),
            ("eagle3 original", 20, 128, {"temperature": 0.3}),
            ("dspark DeepSpec", 400, 64, {"temperature": 0.3}),
            ("dspark DeepSpec", 20, 128, {}),
        ],
    ),
)
def test_a_drafter_that_guesses_badly_costs_under_five_percent(
    pairs, timed, name, length, reply, options
):
    seconds, options = timed(*pairs(name), 0.02), options | {"max_tokens": reply}
    prompts = [random_tokens(length, seed=seed) for seed in range(3)]
    assert seconds(prompts, **options) < 1.05 * seconds(prompts, 0, **options)


@pytest.mark.parametrize("name", ["eagle3 original", "dspark DeepSpec"])
def test_an_idle_drafter_still_reads_a_short_prompt_but_not_a_long_one(pairs, timed, name):
    seconds = timed(*pairs(name), 0.02)
    seconds([random_tokens(20)] * 2, max_tokens=64)

    def unread(length):
        seconds([random_tokens(length)], max_tokens=64)
        (prefix,) = seconds.runtime._scheduler.store.prefixes
        return len(prefix.cache) - 1 - len(prefix.draft_states[seconds.runtime.drafters[0]].cache)

    assert (unread(60), unread(440)) == (0, 384)


@pytest.mark.parametrize("kind", STEP)
def test_reading_that_turns_out_to_be_slow_is_given_up(tmp_path, timed, kind):
    seconds, prompts = timed(*clockwork.make_pair(tmp_path, kind), 2), [clockwork.text(400)]
    first, second, plain = (seconds(prompts, gamma, max_tokens=32) for gamma in (None, None, 0))
    reading = 2 * pass_cost(400)
    assert first - plain > reading / 4
    assert second - plain < reading / 8


@pytest.mark.parametrize("kind", slow_after(1, STEP))
def test_a_good_one_is_used_as_well_as_at_a_fixed_length(tmp_path, timed, kind):
    seconds, prompts = timed(*clockwork.make_pair(tmp_path, kind), 0.02), [clockwork.text(50)] * 3
    auto, fixed, plain = (seconds(prompts, gamma, max_tokens=128) for gamma in (None, 4, 0))
    assert auto < min(1.1 * fixed, plain / 2.5)
