from collections import Counter
from dataclasses import asdict, replace

import pytest

from forerun import theory
from forerun.analysis.bench import passes as bench_passes
from forerun.analysis.bench.figures import compare
from forerun.analysis.bench.prompts import BUILT_IN
from forerun.analysis.bench.race import Run, prepare_cases, race
from forerun.engine.results import Reply, Stats, Tally
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt
from forerun.settings import Settings

PROMPTS = [TaskPrompt("a", "One"), TaskPrompt("b", "Two"), TaskPrompt("a", "Three")]


@pytest.fixture(scope="module")
def runtime(tiny_target):
    with load_runtime(
        Settings(model=tiny_target, draft=("lookup",), gamma=4, threads=1)
    ) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def cases(runtime):
    return prepare_cases(runtime, PROMPTS, Options(max_tokens=48))


def made_up(case, *, tokens, passes, first_s=1.0, decode_s, token=0, **tally):
    tally = Tally(**tally)
    stats = Stats(
        prompt_tokens=1,
        completion_tokens=tokens,
        target_passes=passes,
        drafted=tally.drafted_at.total(),
        accepted=tally.accepted_at.total(),
        first_token_s=first_s,
        decode_s=decode_s,
        cached_tokens=0,
        accepted_prediction_tokens=0,
        rejected_prediction_tokens=0,
    )
    reply = Reply(
        text="",
        token_ids=[token] * tokens,
        prompt_token_ids=[0],
        finish_reason="length",
        logprobs=None,
        stats=stats,
    )
    return Run(case, reply, tally)


def by_depth(*counts):
    return Counter(dict(enumerate(counts)))


def test_the_built_in_prompts_cover_every_task():
    tasks = ["chat", "creative", "code", "editing", "maths", "summary", "japanese"]
    assert Counter(item.task for item in BUILT_IN) == dict.fromkeys(tasks, 2)


def test_contestants_take_turns_after_one_warm_up(runtime, cases, monkeypatch):
    finish, seen = runtime.finish, []
    monkeypatch.setattr(runtime, "finish", lambda request: seen.append(request) or finish(request))
    runs = race(runtime, cases, [0, None, 2])
    assert seen[0].max_tokens == 16
    assert [r.prompt_ids for r in seen[1:]] == [
        c.request.prompt_ids for c in cases for _ in range(3)
    ]
    assert [r.gamma for r in seen[1:]] == [0, None, 2, None, 2, 0, 2, 0, None]
    assert [run.reply.stats.target_passes for run in runs[0]] == [47] * 3


def test_no_run_replays_another(runtime, cases):
    runtime.forget()
    cold, warm = (runtime.finish(cases[0].request).reply.stats for _ in range(2))
    assert warm.cached_tokens > 0 and warm.accepted > cold.accepted
    for run in race(runtime, [cases[0]] * 2, [0, None])[None]:
        assert (run.reply.stats.cached_tokens, run.reply.stats.accepted) == (0, cold.accepted)


def test_figures_are_totals_over_totals(cases):
    plain = [
        made_up(case, tokens=n, passes=n - 1, decode_s=(n - 1) / 10)
        for case, n in zip(cases, (11, 21, 31), strict=True)
    ]
    drafting = {
        "drafts": 5,
        "drafted_at": by_depth(5, 5),
        "tested_at": by_depth(5, 4),
        "accepted_at": by_depth(4, 1),
    }
    runs = [
        made_up(cases[0], tokens=11, passes=5, first_s=2.0, decode_s=0.5, **drafting),
        made_up(cases[1], tokens=21, passes=20, decode_s=2.0),
        made_up(cases[2], tokens=31, passes=30, decode_s=2.0, token=1),
    ]
    got = compare(plain, runs)
    assert asdict(got.tasks["a"]) == pytest.approx(
        {
            "prompts": 2,
            "plain_tokens_per_s": 10,
            "tokens_per_s": 16,
            "speedup": 1.6,
            "request_speedup": 6 / 5.5,
            "acceptance": 0.5,
            "tokens_per_pass": 40 / 35,
            "plain_first_token_s": 1,
            "first_token_s": 1.5,
            "same_text": 1,
        }
    )
    assert (got.tasks["b"].acceptance, got.tasks["b"].speedup) == (None, 1)
    assert got.overall.speedup == pytest.approx(6 / 4.5)
    assert (got.overall.same_text, got.differing_prompts) == (2, [3])
    assert got.acceptance_by_position == [0.8, 0.25]


def test_the_formula_gets_measured_inputs(cases):
    plain = made_up(cases[0], tokens=176, passes=175, decode_s=17.5, target_s=17.5)
    run = made_up(
        cases[0],
        tokens=176,
        passes=100,
        decode_s=14.5,
        drafts=100,
        drafted_at=by_depth(300, 100),  # three alternatives are still one token deep
        tested_at=by_depth(100, 50),
        accepted_at=by_depth(50, 25),
        draft_s=2.0,
        target_s=12.5,
    )
    assert asdict(compare([plain], [run]).formula) == pytest.approx(
        {
            "alpha": 0.5,
            "gamma": 2,
            "cost_ratio": 0.1,
            "pass_cost": 1.25,
            "expected_tokens": 1.75,
            "speedup": theory.speedup(0.5, 2, 0.1),
            "speedup_with_pass_cost": 17.5 / 14.5,
        }
    )
    uneven = replace(run, tally=replace(run.tally, drafted_at=by_depth(100, 50)))
    assert compare([plain], [uneven]).formula.expected_tokens == pytest.approx((1.5 + 1.75) / 2)


def test_pass_costs_interleave_and_score_every_row(runtime, monkeypatch):
    class Clocked:
        """The target, on a clock by which a row takes a second, and a second more each round."""

        info, new_cache = runtime.target.info, runtime.target.new_cache

        def __init__(self):
            self.now, self.passes = 0, []

        def forward(self, segments):
            output = runtime.target.forward(segments)
            rows = len(output.logits)
            self.now += rows + (len(self.passes) - 1) // 16
            self.passes.append((len(segments[0].cache), rows))
            return output

    model, bandwidths = Clocked(), iter([1.0, 3.0, 2.0])
    monkeypatch.setattr(bench_passes, "perf_counter", lambda: model.now)
    monkeypatch.setattr(bench_passes, "memory_bandwidth", lambda threads: next(bandwidths))
    costs = bench_passes.measure_passes(model, 1)
    assert model.passes[1:] == [(64, rows) for rows in range(1, 17)] * 20
    assert [(c.best_s, c.median_s) for c in costs.passes] == [(n, n + 9.5) for n in range(1, 17)]
    assert (costs.weight_bytes_per_s, costs.memory_bytes_per_s) == (costs.weight_bytes, 3.0)
