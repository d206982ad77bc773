"""`forerun simulate`: the acceptance rule on synthetic distributions, beside the formulas."""

from forerun.analysis.simulation import Experiment, simulate
from forerun.cli import console
from forerun.cli.flags import AsJson, with_flags
from forerun.cli.plots import Plot, plot_simulation

_PREDICTION = {"": "{name}", "measured": "{measured:.4f}", "predicted": "{predicted:.4f}"}
_DISTANCE = {
    "": "{name}",
    "largest error": "{largest_error:.2g}",
    "KL divergence": "{kl_divergence:.2g}",
    "χ²": "{chi_square:,.1f}",
    "df": "{degrees_of_freedom}",
    "p-value": "{p_value:.2g}",
}


@with_flags
def command(experiment: Experiment, as_json: AsJson = False, plot: Plot = None) -> None:
    """Run the engine's acceptance rule on synthetic distributions. No model is needed.

    The target's logits are normal with deviation 2. The plot has the target, the draft and the
    output.
    """
    result = simulate(experiment)
    if as_json:
        console.print_json(vars(experiment) | console.figures_of(result))
    else:
        rows = [
            {"name": "acceptance rate", **vars(result.acceptance_rate)},
            {"name": "tokens per round", **vars(result.tokens_per_round)},
        ]
        title = f"{result.rounds:,} rounds at γ = {experiment.gamma}"
        console.print_figures(title, _PREDICTION, rows)
        distances = {"speculative": result.output, "drawn directly": result.direct}
        rows = [{"name": name, **vars(each), **vars(each.fit)} for name, each in distances.items()]
        title = f"Distance of {experiment.samples:,} tokens from the target"
        console.print_figures(title, _DISTANCE, rows)
        console.write("Tokens drawn directly from the target show the error of chance alone.\n")
    if plot is not None:
        plot_simulation(plot, result)
