"""`forerun verify`: check the promise of the same answer on the user's own models."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from forerun.analysis.verify import LEVEL, Distribution, Equality, Verification, verify
from forerun.cli import console
from forerun.cli.flags import AsJson, with_flags
from forerun.cli.plots import Plot, plot_verification
from forerun.cli.progress import progress
from forerun.declared import whole
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}  # 2 is a mistake in the arguments
_SEEDED = Options(max_tokens=48, temperature=1.0, seed=0)
_POSITION = {
    "position": "{position}",
    "tested": "{samples}",
    "accepted": "{accepted}",
    "refused": "{refused}",
    "χ²": "{chi_square:.1f}",
    "df": "{degrees_of_freedom}",
    "p-value": "{p_value:.2g}",
    "missable bias": "{missable_bias:.1%}",
}


@with_flags
def command(
    settings: Settings,
    options: Options = _SEEDED,
    prompt: Annotated[
        str | None, typer.Argument(help="Check on this prompt, not on the built-in ones.")
    ] = None,
    samples: Annotated[
        int, typer.Option(metavar="N", help="How many unseeded replies. More catch a smaller bias.")
    ] = 2000,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Check that drafting leaves a model's output unchanged.

    Greedy and seeded replies must equal plain decoding's, and unseeded ones must fit the target's
    probabilities. Here --gamma auto means 4, and unseeded replies default to --top-k 4. The plot
    has their counts against the target's. Exits with 0 for a pass, 1 for a failure, and 3 if
    nothing was drafted to test.
    """
    whole(100, 10**6).check("--samples", samples)
    if options.temperature == 0:
        raise ForerunError(
            "--temperature is for the sampled checks and must be above 0; greedy is always checked"
        )
    with load_runtime(settings) as runtime, progress("unseeded replies", samples) as step:
        result = verify(runtime, prompt, options, samples, step)
    info, drafters = runtime.target.info, [drafter.name for drafter in runtime.drafters]
    if as_json:
        setup = {"model": info.name, "backend": info.backend, "dtype": info.dtype}
        console.print_json(setup | {"drafters": drafters} | vars(result))
    else:
        _print_tables(result, samples, drafters)
        for line in *_findings(result, runtime.codec), _conclusion(result):
            console.write(f"{line}\n")
    if plot is not None:
        plot_verification(plot, [position.cells for position in result.unseeded.positions])
    raise typer.Exit(_EXIT_STATUS[result.verdict])


def _checks(result: Verification) -> dict[str, Equality | Distribution]:
    return {"greedy": result.greedy, "seeded": result.seeded, "unseeded": result.unseeded}


def _print_tables(result: Verification, samples: int, drafters: Sequence[str]) -> None:
    several = drafters if len(drafters) > 1 else []
    rows = []
    for name, check in _checks(result).items():
        accepted = [check.accepted, *(check.accepted_from.get(drafter, 0) for drafter in several)]
        rows.append([name, check.tokens, *accepted, check.refused, check.bonus, check.verdict])
    sources = (f"from {drafter}" for drafter in several)
    columns = ["check", "tokens", "accepted", *sources, "refused", "bonus", "result"]
    console.print_table(f"Checks at γ = {result.gamma}", columns, rows)
    if result.unseeded.tokens:
        sampling = result.unseeded.sampling
        top_k = f", top-k {sampling.top_k}" if (sampling.top_k or 0) > 0 else ""
        title = f"{samples:,} unseeded replies at temperature {sampling.temperature:g}{top_k}"
        console.print_figures(title, _POSITION, map(vars, result.unseeded.positions))


def _findings(result: Verification, codec: Codec) -> Iterator[str]:
    def name(token: int | None) -> str:
        return "the reply's end" if token is None else f"{codec.token_text(token)!r} (id {token})"

    for kind, check in ("Greedy", result.greedy), ("Seeded", result.seeded):
        for each in check.differences:
            cause = "a rounding tie" if each.rounding_tie else "a fault, not rounding"
            yield (
                f"{kind} reply {each.prompt} first differs at position {each.position}: "
                f"{name(each.speculative_token)} where plain decoding gives "
                f"{name(each.plain_token)}. The top two logits there are "
                f"{each.top_two_gap:.3g} apart. This is {cause}."
            )
    unseeded = result.unseeded
    for position in unseeded.positions:
        where = f"Unseeded tokens at position {position.position}"
        if tokens := position.impossible_tokens:
            yield f"{where} include {name(tokens[0])}, which the target never gives there."
        elif position.failed:
            yield f"{where} do not fit the target: the p-value is {LEVEL:g} or less."
    if unseeded.missable_bias is not None:
        yield (
            f"A correct engine fails the unseeded check in at most {unseeded.false_alarm_rate:.1%} "
            f"of runs.\nIt could miss a bias that moves under {unseeded.missable_bias:.1%} of the "
            "probability at a drafted position; it catches a larger one in about "
            f"{unseeded.power:.0%} of runs or more."
        )


def _conclusion(result: Verification) -> str:
    if result.verdict == "pass":
        ties = result.greedy.differences or result.seeded.differences
        return f"PASS: drafting left the output unchanged{', but for rounding' if ties else ''}."
    names = [name for name, check in _checks(result).items() if check.verdict == result.verdict]
    if result.verdict == "fail":
        return f"FAIL: the output is not the target's ({', '.join(names)})."
    if not names:
        idle = " or ".join(result.crowded_out)
        return f"INCONCLUSIVE: no guess from {idle} was accepted. Verify each --draft alone."
    remedy = "It takes a --draft that guesses here, --gamma above 0 and --max-tokens above 2."
    if names == ["unseeded"] and (result.unseeded.accepted or result.unseeded.refused):
        remedy = "Use a --top-k from 2 to 8, more --samples or a more open prompt."
    return f"INCONCLUSIVE: no drafted token was tested ({', '.join(names)}). {remedy}"
