"""`forerun simulate`: the acceptance rule on synthetic distributions, beside the formulas."""

from pathlib import Path
from typing import Annotated, Any

import typer

from forerun import theory
from forerun.analysis.plotting import check_plot_path
from forerun.analysis.theory.plot import plot_simulation
from forerun.analysis.theory.simulation import Simulation, simulate
from forerun.cli import console


def command(
    vocab_size: Annotated[int, typer.Option(metavar="N", help="Tokens to choose from.")] = 1000,
    draft_scale: Annotated[
        float, typer.Option(metavar="X", help="The draft's logits are the target's times this.")
    ] = 0.8,
    gamma: Annotated[int, typer.Option(metavar="N", help="The draft length.")] = 5,
    samples: Annotated[int, typer.Option(metavar="N", help="Tokens to emit.")] = 100_000,
    seed: Annotated[int, typer.Option(metavar="N", help="Fixes the logits and the draws.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw target, draft and output, as PNG or SVG."),
    ] = None,
) -> None:
    """Run the engine's acceptance rule on synthetic distributions. No model is needed.

    The target's logits are normal with deviation 2.
    """
    if plot is not None:
        check_plot_path(plot)
    setup: dict[str, Any] = {
        "vocab_size": vocab_size,
        "draft_scale": draft_scale,
        "gamma": gamma,
        "samples": samples,
        "seed": seed,
    }
    result = simulate(**setup)
    comparison = _compare(result)
    if as_json:
        distances = {"output": result.output, "direct": result.direct}
        console.print_json(setup | {"rounds": result.rounds} | comparison | distances)
    else:
        _print_tables(result, comparison)
    if plot is not None:
        plot_simulation(plot, result)


def _compare(result: Simulation) -> dict[str, dict[str, Any]]:
    return {
        "acceptance_rate": {
            "measured": result.accepted / (result.accepted + result.refused),
            "predicted": result.alpha,
        },
        "tokens_per_round": {
            "measured": result.tokens_per_round,
            "predicted": theory.expected_tokens(result.alpha, result.gamma),
        },
        "accepted_length_pmf": {
            "measured": result.kept / result.rounds,
            "predicted": theory.accepted_length_pmf(result.alpha, result.gamma),
        },
    }


def _print_tables(result: Simulation, comparison: dict[str, dict[str, Any]]) -> None:
    console.print_table(
        f"{result.rounds:,} rounds at γ = {result.gamma}",
        ["", "measured", "predicted"],
        (
            [key.replace("_", " "), *(f"{value:.4f}" for value in comparison[key].values())]
            for key in ("acceptance_rate", "tokens_per_round")
        ),
    )
    distances = result.output, result.direct
    console.print_table(
        f"Distance of {result.counts.sum():,} tokens from the target",
        ["", "speculative", "drawn directly"],
        [
            ["largest error", *(f"{each.largest_error:.2g}" for each in distances)],
            ["KL divergence, nats", *(f"{each.kl_divergence:.2g}" for each in distances)],
            ["chi-square", *(f"{each.fit.chi_square:,.1f}" for each in distances)],
            ["degrees of freedom", *(each.fit.degrees_of_freedom for each in distances)],
            ["p-value", *(f"{each.fit.p_value:.2g}" for each in distances)],
        ],
    )
    console.write("Tokens drawn directly from the target show the error that chance alone gives.\n")
