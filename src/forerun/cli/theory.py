"""`forerun theory`: what the formulas predict, and the limit that memory sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.filesize import decimal

from forerun import theory
from forerun.analysis.roofline import Estimate, Workload, estimate, with_sizes_of
from forerun.cli import console
from forerun.cli.flags import AsJson, with_flags
from forerun.cli.plots import Plot, plot_theory
from forerun.declared import Declared, option

_ALPHAS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_GAMMAS = (3, 5, 8, 12)


@dataclass(frozen=True, kw_only=True)
class Question(Declared):
    """The functions of `forerun.theory` check the numbers."""

    alpha: list[float] | None = option("An acceptance rate. By default, 0.1 to 0.95.", flag="A")
    gamma: list[int] | None = option("A draft length. By default, 3, 5, 8 and 12.", flag="N")
    cost_ratio: float = option("A draft step's time over a target pass's.", flag="C", default=0.1)
    model: str | None = option("Estimate for this model. No weights download.", flag="ID|FOLDER")


@with_flags
def command(question: Question, work: Workload, as_json: AsJson = False, plot: Plot = None) -> None:
    """Work out what speculation can gain.

    With --model or --parameters, estimate how fast memory lets that model decode, by default on an
    A100. The plot has tokens and speed-up against the acceptance rate.
    """
    alphas, gammas, cost = question.alpha or _ALPHAS, question.gamma or _GAMMAS, question.cost_ratio
    rates = [_predict(alpha, gammas, cost) for alpha in alphas]
    if question.model is not None:
        work = with_sizes_of(question.model, work)
    limit = None
    if work != Workload():
        work = replace(work, bytes_per_weight=work.bytes_per_weight or 2.0)
        limit = estimate(work)
    if as_json:
        memory = limit and vars(work) | vars(limit)
        console.print_json({"cost_ratio": cost, "rates": rates, "memory": memory})
    else:
        if limit is None or question != Question(model=question.model):
            _print_rates(rates, gammas, cost)
        if limit is not None:
            _print_estimate(work, limit)
    if plot is not None:
        plot_theory(plot, alphas, gammas, cost)


def _predict(alpha: float, gammas: Sequence[int], cost: float) -> dict[str, Any]:
    def at(gamma: int) -> dict[str, float]:
        tokens, speedup = theory.expected_tokens(alpha, gamma), theory.speedup(alpha, gamma, cost)
        return {"gamma": gamma, "expected_tokens": tokens, "speedup": speedup}

    best = theory.best_gamma(alpha, cost)
    return {"alpha": alpha, "drafts": [at(gamma) for gamma in gammas], "best": at(best)}


def _print_rates(rates: Sequence[dict[str, Any]], gammas: Sequence[int], cost: float) -> None:
    cell, best = "{expected_tokens:.2f}, {speedup:.2f}x", "{speedup:.2f}x at γ = {gamma}"
    console.print_table(
        f"Tokens from one target pass, and the speed-up at c = {cost:g}",
        ["α", *(f"γ = {gamma}" for gamma in gammas), "best"],
        ([r["alpha"], *map(cell.format_map, r["drafts"]), best.format(**r["best"])] for r in rates),
    )


def _print_estimate(work: Workload, limit: Estimate) -> None:
    rows = [("weights", decimal(round(limit.weight_bytes)))]
    if limit.cache_bytes_per_token:
        rows.append(("KV cache for one token", decimal(limit.cache_bytes_per_token)))
    if work.context:
        cache = f"KV cache for {work.batch:,} × {work.context:,} tokens"
        rows.append((cache, decimal(limit.cache_bytes)))
        rows.append(("reading the cache", f"{limit.read_cache_s * 1e3:,.4g} ms"))
    rows += [
        ("reading the weights", f"{limit.read_weights_s * 1e3:,.4g} ms"),
        ("arithmetic", f"{limit.arithmetic_s * 1e3:,.4g} ms"),
        ("time per token", f"{limit.token_s * 1e3:,.4g} ms"),
        ("tokens/s", f"{limit.tokens_per_s:,.1f}"),
        ("arithmetic used", f"{limit.arithmetic_share:.2%}"),
        ("compute-bound from", f"{limit.compute_bound_rows:,.4g} rows a pass"),
    ]
    machine = f"{work.bandwidth / 1e9:,g} GB/s and {work.flops / 1e12:,g} TFLOP/s"
    title = f"Plain decoding of {work.parameters:,.0f} weights at {machine}"
    console.print_table(title, [f"batch of {work.batch:,}", "at best"], rows)
