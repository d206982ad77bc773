"""`forerun verify`: check the promise of the same answer on the user's own models."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.analysis.fit import POWER
from forerun.analysis.plotting import check_plot_path
from forerun.analysis.verify.checks import (
    Trials,
    Verification,
    check_arguments,
    prepare_trials,
    verify,
)
from forerun.analysis.verify.distribution import FALSE_ALARM_RATE, LEVEL, Position
from forerun.analysis.verify.equality import Difference
from forerun.analysis.verify.plot import plot_verification
from forerun.cli import console
from forerun.cli.flags import with_flags
from forerun.cli.progress import progress
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}  # 2 is a mistake in the arguments


@with_flags
def command(
    settings: Settings,
    options: Options,
    prompt: Annotated[
        str | None, typer.Argument(help="Check on this prompt, not on the built-in ones.")
    ] = None,
    samples: Annotated[
        int, typer.Option(metavar="N", help="Unseeded replies. More catch a smaller bias.")
    ] = 2000,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the samples against the target, as PNG or SVG."),
    ] = None,
) -> None:
    """Check that drafting leaves a model's output unchanged.

    Greedy and seeded replies must equal plain decoding's, and unseeded ones must fit the target's
    probabilities. Here the defaults are --gamma 4, --max-tokens 48, --temperature 1 and --seed 0,
    and --top-k 4 for the unseeded replies. Exits with 0 for a pass, 1 for a failure, and 3 if
    nothing was drafted to test.
    """
    check_arguments(options, samples)
    if plot is not None:
        check_plot_path(plot)
    with load_runtime(settings) as runtime:
        trials = prepare_trials(runtime, prompt, options, samples)
        with progress("verifying", trials.steps) as step:
            result = verify(runtime, trials, step)
        info, drafters = runtime.target.info, [drafter.name for drafter in runtime.drafters]
        if as_json:
            setup = {"model": info.name, "backend": info.backend, "dtype": info.dtype}
            console.print_json(setup | {"drafters": drafters} | _report(trials, result))
        else:
            _print_tables(trials, result, drafters)
            lines = [*_findings(result, runtime.codec), *_strength(result), _conclusion(result)]
            console.write("".join(f"{line}\n" for line in lines))
    if plot is not None:
        plot_verification(plot, result.unseeded.positions)
    raise typer.Exit(EXIT_STATUS[result.verdict])


def _report(trials: Trials, result: Verification) -> dict[str, Any]:
    report: dict[str, Any] = {"gamma": trials.gamma, "verdict": result.verdict}
    for name, check in result.checks.items():
        report[name] = {"verdict": check.verdict, "tokens": check.tokens, **asdict(check.drafting)}
    report["crowded_out"] = result.crowded_out
    report["greedy"]["differences"] = result.greedy.differences
    report["seeded"]["differences"] = result.seeded.differences
    report["unseeded"] |= {
        "false_alarm_rate": FALSE_ALARM_RATE,
        "missable_bias": result.unseeded.missable_bias,
        "power": POWER,
        "positions": [
            {
                "position": each.position,
                "failed": each.failed,
                "impossible_tokens": each.impossible_tokens,
                **asdict(each.drafting),
                **asdict(each.fit),
            }
            for each in result.unseeded.positions
        ],
    }
    return report


def _print_tables(trials: Trials, result: Verification, drafters: Sequence[str]) -> None:
    columns = {f"from {name}": name for name in drafters} if len(drafters) > 1 else {}
    rows = []
    for name, check in result.checks.items():
        drafting = check.drafting
        shares = [drafting.accepted_from.get(drafter, 0) for drafter in columns.values()]
        counts = [check.tokens, drafting.accepted, *shares, drafting.refused, drafting.bonus]
        rows.append([name, *counts, check.verdict])
    console.print_table(
        f"Checks at γ = {trials.gamma}",
        ["check", "tokens", "accepted", *columns, "refused", "bonus", "result"],
        rows,
    )
    if not trials.samples:
        return
    sampling = trials.unseeded.sampling
    top_k = f", top-k {sampling.top_k}" if (sampling.top_k or 0) > 0 else ""
    console.print_table(
        f"{trials.samples:,} unseeded replies at temperature {sampling.temperature:g}{top_k}",
        ["position", "tested", "accepted", "refused", "χ²", "df", "p-value", "missable bias"],
        map(_position_row, result.unseeded.positions),
    )


def _position_row(position: Position) -> list[object]:
    fit, drafting = position.fit, position.drafting
    return [
        position.position,
        fit.samples,
        drafting.accepted,
        drafting.refused,
        f"{fit.chi_square:.1f}",
        fit.degrees_of_freedom,
        f"{fit.p_value:.2g}",
        f"{fit.missable_bias:.1%}",
    ]


def _findings(result: Verification, codec: Codec) -> list[str]:
    lines = [
        _describe(name, difference, codec)
        for name, check in (("Greedy", result.greedy), ("Seeded", result.seeded))
        for difference in check.differences
    ]
    for each in result.unseeded.positions:
        where = f"Unseeded tokens at position {each.position}"
        if each.impossible_tokens:
            token = _name(each.impossible_tokens[0], codec)
            lines.append(f"{where} include {token}, which the target never gives there.")
        elif each.failed:
            lines.append(f"{where} do not fit the target: the p-value is {LEVEL:g} or less.")
    return lines


def _describe(check: str, difference: Difference, codec: Codec) -> str:
    cause = "a rounding tie" if difference.rounding_tie else "a fault, not rounding"
    return (
        f"{check} reply {difference.prompt} first differs at position {difference.position}: "
        f"{_name(difference.speculative_token, codec)} where plain decoding gives "
        f"{_name(difference.plain_token, codec)}. The top two logits there are "
        f"{difference.top_two_gap:.3g} apart. This is {cause}."
    )


def _name(token: int | None, codec: Codec) -> str:
    return "the end of the reply" if token is None else f"{codec.token_text(token)!r} (id {token})"


def _strength(result: Verification) -> list[str]:
    if (bias := result.unseeded.missable_bias) is None:
        return []
    return [
        f"A correct engine fails the unseeded check in at most {FALSE_ALARM_RATE:.1%} of runs.",
        f"It could miss a bias that moves under {bias:.1%} of the probability at a drafted "
        f"position; it catches a larger one in about {POWER:.0%} of runs or more.",
    ]


def _conclusion(result: Verification) -> str:
    if result.verdict == "pass":
        ties = result.greedy.differences or result.seeded.differences
        return f"PASS: drafting left the output unchanged{', but for rounding' if ties else ''}."
    names = [name for name, check in result.checks.items() if check.verdict == result.verdict]
    if result.verdict == "fail":
        return f"FAIL: the output is not the target's ({', '.join(names)})."
    if not names:
        idle = " or ".join(result.crowded_out)
        return f"INCONCLUSIVE: no guess from {idle} was accepted. Verify each --draft alone."
    remedy = "It takes a --draft that guesses here, --gamma above 0 and --max-tokens above 2."
    if names == ["unseeded"] and result.unseeded.drafting.tested:
        remedy = "Use a --top-k from 2 to 8, more --samples or a more open prompt."
    return f"INCONCLUSIVE: no drafted token was tested ({', '.join(names)}). {remedy}"
