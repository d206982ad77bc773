"""`forerun bench`: speculative against plain decoding, on this machine. Tables fit 80 columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from forerun.analysis.bench.figures import Comparison, compare
from forerun.analysis.bench.passes import ROUNDS, PassTimings, measure_passes
from forerun.analysis.bench.prompts import BUILT_IN
from forerun.analysis.bench.race import prepare_cases, race
from forerun.backends.native.machine import default_threads
from forerun.cli import console
from forerun.cli.flags import AsJson, with_flags
from forerun.cli.plots import Plot, plot_bench
from forerun.cli.progress import progress
from forerun.declared import Bounds, Declared, option, whole
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import read_prompts
from forerun.settings import MAX_GAMMA, Settings

_DEFAULTS = Options(max_tokens=128)
_GAMMA = whole(1, MAX_GAMMA)
_GAMMAS = Bounds(lambda gammas: all(map(_GAMMA.holds, gammas)), _GAMMA.wording)
_FIGURES = {
    "": "{name}",
    "plain\ntok/s": "{plain_tokens_per_s:.1f}",
    "spec.\ntok/s": "{tokens_per_s:.1f}",
    "speed-\nup": "{speedup:.2f}x",
    "whole\nrequest": "{request_speedup:.2f}x",
    "accepted": "{acceptance:.0%}",
    "tokens\n/pass": "{tokens_per_pass:.2f}",
    "first token\nplain/spec.": "{plain_first_token_s:.2f}/{first_token_s:.2f} s",
    "same\ntext": "{same_text}/{prompts}",
}
_FORMULA = (
    "Measured: α = {alpha:.2f}, c = {cost_ratio:.3f}, mean γ = {gamma:.2f}, and a pass costs v = "
    "{pass_cost:.2f}.\nThe formula then expects E = {expected_tokens:.2f} tokens a pass, and a "
    "speed-up of\nE / (γc + 1) = {speedup:.2f}x, or with the pass's cost E / (γc + v) = "
    "{speedup_with_pass_cost:.2f}x.\n\n"
)


@dataclass(frozen=True, kw_only=True)
class Plan(Declared):
    prompts: Path | None = option(
        "Prompts in CSV, JSON Lines or text, in place of the built-in ones.", flag="FILE"
    )
    compare_gamma: list[int] | None = option("Also time this fixed draft length.", _GAMMAS, "N")
    no_pass_costs: bool = option("Do not time a pass at each row count.", flag="", default=False)
    only_pass_costs: bool = option("Time those passes and no prompts.", flag="", default=False)


@with_flags
def command(
    plan: Plan,
    settings: Settings,
    options: Options = _DEFAULTS,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Time speculative against plain decoding, taking turns prompt by prompt.

    The plot has the speed-up by task, and the acceptance at each position of a draft.
    """
    if plan.only_pass_costs and (plan != Plan(only_pass_costs=True) or plot):
        raise ForerunError(
            "--only-pass-costs runs no prompts; "
            "drop it, or --no-pass-costs, --prompts, --compare-gamma and --plot"
        )
    prompts = BUILT_IN if plan.prompts is None else read_prompts(plan.prompts)
    main, fixed, costs = None, {}, None
    with load_runtime(settings) as runtime:
        info = runtime.target.info
        if not plan.only_pass_costs:
            cases = prepare_cases(runtime, prompts, options)
            gammas = sorted(set(plan.compare_gamma or ()))
            with progress("replies", len(cases) * (2 + len(gammas))) as step:
                runs = race(runtime, cases, [0, None, *gammas], step)
            main = compare(runs[0], runs[None])
            fixed = {gamma: compare(runs[0], runs[gamma]) for gamma in gammas}
            if not as_json:  # now, because the pass costs take minutes more
                _print_race(settings.gamma, main, fixed)
        if plan.only_pass_costs or (info.rollback and not plan.no_pass_costs):
            with progress("rounds of passes", ROUNDS) as step:
                costs = measure_passes(runtime.target, settings.threads or default_threads(), step)
    if as_json:
        console.print_json(
            {
                "model": info.name,
                "backend": info.backend,
                "dtype": info.dtype,
                "runs_on": info.runs_on,
                "drafters": [drafter.name for drafter in runtime.drafters],
                "gamma": settings.gamma,
                "max_tokens": options.max_tokens,
                "speculative": main,
                "fixed_gammas": fixed,
                "pass_costs": costs,
            }
        )
    elif costs is not None:
        _print_pass_costs(costs)
    if plot is not None and main is not None:
        speedups = {task: f.speedup for task, f in main.tasks.items() if f.speedup is not None}
        plot_bench(plot, speedups, main.acceptance_by_position)


def _print_race(gamma: int | str, main: Comparison, fixed: Mapping[int, Comparison]) -> None:
    others = ((f"γ = {length}", each.overall) for length, each in fixed.items())
    named = [*main.tasks.items(), ("overall", main.overall), *others]
    rows = ({"name": name, **vars(figures)} for name, figures in named)
    console.print_figures(f"Speculative (gamma {gamma}) against plain", _FIGURES, rows)
    if main.formula is not None:
        console.write(_FORMULA.format_map(vars(main.formula)))
    differing = {number for each in (main, *fixed.values()) for number in each.differing_prompts}
    if differing:
        numbers = ", ".join(map(str, sorted(differing)))
        notice = f"the text differs from plain on prompts {numbers}; `forerun verify` tells why"
        console.note(notice, console.YELLOW)


def _print_pass_costs(costs: PassTimings) -> None:
    def cell(seconds: float, one_row: float) -> str:
        return f"{seconds * 1e3:.1f} ms, {seconds / one_row:.2f}x"

    one = costs.passes[0]
    console.print_table(
        f"Time of a pass, and its ratio to one row's, from {ROUNDS} interleaved rounds",
        ["rows", "best", "median"],
        (
            [c.rows, cell(c.best_s, one.best_s), cell(c.median_s, one.median_s)]
            for c in costs.passes
        ),
    )
    size, rate = costs.weight_bytes, costs.weight_bytes_per_s
    line = f"One row streams {size / 1e9:.2f} GB of weights at {rate / 1e9:.1f} GB/s"
    if (memory := costs.memory_bytes_per_s) is not None:
        line += f",\n{rate / memory:.0%} of the measured memory bandwidth, {memory / 1e9:.1f} GB/s"
    console.write(line + ".\n")
