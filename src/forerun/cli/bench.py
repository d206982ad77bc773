"""`forerun bench`: speculative against plain decoding, on this machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from forerun.analysis.bench.figures import Comparison, compare
from forerun.analysis.bench.passes import ROUNDS, PassTimings, measure_passes
from forerun.analysis.bench.plot import plot_bench
from forerun.analysis.bench.prompts import BUILT_IN
from forerun.analysis.bench.race import prepare_cases, race
from forerun.analysis.plotting import check_plot_path
from forerun.backends.native.machine import default_threads
from forerun.cli import bench_tables, console
from forerun.cli.flags import with_flags
from forerun.cli.progress import progress
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt, read_prompts
from forerun.runtime import Runtime
from forerun.settings import MAX_GAMMA, Settings

_DEFAULTS = Options(max_tokens=128)


@with_flags
def command(
    *,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CSV, JSON Lines or text, in place of our prompts."),
    ] = None,
    compare_gamma: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Also time this fixed draft length. Repeatable."),
    ] = None,
    no_pass_costs: Annotated[
        bool, typer.Option("--no-pass-costs", help="Leave out the cost of a pass by row count.")
    ] = False,
    only_pass_costs: Annotated[
        bool, typer.Option("--only-pass-costs", help="Measure nothing but that.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object, not tables.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw speed-up and acceptance, as PNG or SVG."),
    ] = None,
    settings: Settings,
    options: Options = _DEFAULTS,
) -> None:
    """Time speculative against plain decoding, taking turns prompt by prompt."""
    fixed = sorted(set(compare_gamma or ()))
    if any(not 1 <= gamma <= MAX_GAMMA for gamma in fixed):
        raise ForerunError(f"--compare-gamma takes a draft length from 1 to {MAX_GAMMA}")
    if only_pass_costs and (no_pass_costs or prompts or fixed or plot):
        raise ForerunError(
            "--only-pass-costs runs no prompts; "
            "drop it, or --no-pass-costs, --prompts, --compare-gamma and --plot"
        )
    if plot is not None:
        check_plot_path(plot)
    items = BUILT_IN if prompts is None else read_prompts(prompts)

    with load_runtime(settings) as runtime:
        info = runtime.target.info
        drafters = [drafter.name for drafter in runtime.drafters]
        main, others = (None, {}) if only_pass_costs else _race(runtime, items, options, fixed)
        if main is not None and not as_json:  # now, because the pass costs take minutes more
            bench_tables.print_race(settings.gamma, main, others)
        wanted = only_pass_costs or (info.rollback and not no_pass_costs)
        costs = _pass_costs(runtime) if wanted else None
    if as_json:
        console.print_json(
            {
                "model": info.name,
                "backend": info.backend,
                "dtype": info.dtype,
                "runs_on": info.runs_on,
                "drafters": drafters,
                "gamma": settings.gamma,
                "max_tokens": options.max_tokens,
                "speculative": main,
                "fixed_gammas": others,
                "pass_costs": costs,
            }
        )
    elif costs is not None:
        bench_tables.print_pass_costs(costs)
    if plot is not None and main is not None:
        speedups = {task: f.speedup for task, f in main.tasks.items() if f.speedup is not None}
        plot_bench(plot, speedups, main.acceptance_by_position)


def _race(
    runtime: Runtime, prompts: Sequence[TaskPrompt], options: Options, fixed: Sequence[int]
) -> tuple[Comparison, dict[int, Comparison]]:
    cases = prepare_cases(runtime, prompts, options)
    gammas = [0, None, *fixed]
    with progress("replies", len(cases) * len(gammas)) as step:
        runs = race(runtime, cases, gammas, step)
    return compare(runs[0], runs[None]), {gamma: compare(runs[0], runs[gamma]) for gamma in fixed}


def _pass_costs(runtime: Runtime) -> PassTimings:
    with progress("pass costs", ROUNDS) as step:
        return measure_passes(runtime.target, runtime.settings.threads or default_threads(), step)
