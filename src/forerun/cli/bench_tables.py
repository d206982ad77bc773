"""The tables of `forerun bench`. Each fits 80 columns."""

from collections.abc import Mapping

from forerun.analysis.bench.figures import Comparison, Figures, Formula
from forerun.analysis.bench.passes import ROUNDS, PassTimings
from forerun.cli import console

_COLUMNS = (
    "plain\ntok/s",
    "spec.\ntok/s",
    "speed-\nup",
    "whole\nrequest",
    "accepted",
    "tokens\n/pass",
    "first token\nplain/spec.",
    "same\ntext",
)


def print_race(gamma: int | str, main: Comparison, fixed: Mapping[int, Comparison]) -> None:
    rows = [_row(task, figures) for task, figures in main.tasks.items()]
    rows.append(_row("overall", main.overall))
    console.print_table(f"Speculative (gamma {gamma}) against plain", ["task", *_COLUMNS], rows)
    if fixed:
        rows = [_row(str(n), other.overall) for n, other in [(gamma, main), *fixed.items()]]
        console.print_table("Draft lengths, overall", ["gamma", *_COLUMNS], rows)
    if main.formula is not None:
        _print_formula(main.formula, main.overall)
    differing = {number for each in (main, *fixed.values()) for number in each.differing_prompts}
    if differing:
        numbers = ", ".join(map(str, sorted(differing)))
        notice = f"the text differs from plain on prompts {numbers}; `forerun verify` tells why"
        console.note(notice, console.YELLOW)


def _row(label: str, figures: Figures) -> list[str]:
    return [
        label,
        _show(figures.plain_tokens_per_s, "{:.1f}"),
        _show(figures.tokens_per_s, "{:.1f}"),
        _show(figures.speedup, "{:.2f}x"),
        _show(figures.request_speedup, "{:.2f}x"),
        _show(figures.acceptance, "{:.0%}"),
        _show(figures.tokens_per_pass, "{:.2f}"),
        f"{figures.plain_first_token_s:.2f}/{figures.first_token_s:.2f} s",
        _show(figures.same_text, f"{{}}/{figures.prompts}"),
    ]


def _show(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _print_formula(formula: Formula, overall: Figures) -> None:
    title = (
        f"Measured: α = {formula.alpha:.2f}, c = {formula.cost_ratio:.3f}, "
        f"mean γ = {formula.gamma:.2f}, cost of a pass v = {formula.pass_cost:.2f}"
    )
    expected = formula.expected_tokens
    rows = [
        ("formula, E / (γc + 1)", expected, formula.speedup),
        ("with the pass cost, E / (γc + v)", expected, formula.speedup_with_pass_cost),
        ("measured", overall.tokens_per_pass, overall.speedup),
    ]
    console.print_table(
        title,
        ["", "tokens/pass", "speed-up"],
        [(label, _show(tokens, "{:.2f}"), _show(gain, "{:.2f}x")) for label, tokens, gain in rows],
    )


def print_pass_costs(costs: PassTimings) -> None:
    one = costs.passes[0]
    console.print_table(
        f"Cost of one pass, from {ROUNDS} interleaved rounds",
        ["rows", "best ms", "x one row", "median ms", "x one row"],
        [
            (
                cost.rows,
                f"{cost.best_s * 1e3:.1f}",
                f"{cost.best_s / one.best_s:.2f}",
                f"{cost.median_s * 1e3:.1f}",
                f"{cost.median_s / one.median_s:.2f}",
            )
            for cost in costs.passes
        ],
    )
    streamed, memory = costs.weight_bytes_per_s, costs.memory_bytes_per_s
    line = (
        f"One row streams {costs.weight_bytes / 1e9:.2f} GB of weights at {streamed / 1e9:.1f} GB/s"
    )
    if memory is not None:
        line += (
            f",\n{streamed / memory:.0%} of the measured memory bandwidth, {memory / 1e9:.1f} GB/s"
        )
    console.write(line + ".\n")
