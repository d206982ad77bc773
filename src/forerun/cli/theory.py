"""`forerun theory`: what the formulas predict, and the limit that memory sets."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun import theory
from forerun.analysis.plotting import check_plot_path
from forerun.analysis.theory.plot import plot_theory
from forerun.analysis.theory.roofline import Estimate, Workload, estimate
from forerun.cli import console
from forerun.errors import ForerunError, UnsupportedError

ALPHAS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
GAMMAS = (3, 5, 8, 12)
COST_RATIO = 0.1
# An A100 with 80 GB, running 16-bit weights.
MACHINE = {"bytes_per_weight": 2.0, "bandwidth": 2e12, "flops": 312e12}

_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12, "P": 1e15}


def _quantity(text: str) -> float:
    scale = _SUFFIXES.get(text[-1:].upper())
    try:
        return float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number such as 70e9, 70B or 2T") from None


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def _large(help: str) -> Any:
    return typer.Option(metavar="NUMBER", parser=_quantity, help=help)


def command(
    alpha: Annotated[
        list[float] | None, _flag("A", "An acceptance rate. Repeatable; by default 0.1 to 0.95.")
    ] = None,
    gamma: Annotated[
        list[int] | None, _flag("N", "A draft length. Repeatable; by default 3, 5, 8 and 12.")
    ] = None,
    cost_ratio: Annotated[
        float | None, _flag("C", "A draft step's time over a target pass's. By default 0.1.")
    ] = None,
    model: Annotated[
        str | None, _flag("ID|FOLDER", "Estimate for this model. No weights are downloaded.")
    ] = None,
    parameters: Annotated[float | None, _large("Estimate for this many weights: 70B.")] = None,
    layers: Annotated[int | None, _flag("N", "Layers, for the cache's size.")] = None,
    kv_width: Annotated[int | None, _flag("N", "KV heads times head size.")] = None,
    bytes_per_weight: Annotated[
        float | None, _flag("X", "By default the model's own, or 2.")
    ] = None,
    bandwidth: Annotated[float | None, _large("Bytes a second. By default 2T, an A100's.")] = None,
    flops: Annotated[float | None, _large("FLOP/s. By default 312T, an A100's.")] = None,
    batch: Annotated[int | None, _flag("N", "Requests decoded together. By default 1.")] = None,
    context: Annotated[int | None, _flag("N", "Cached tokens a request. By default 0.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None, _flag("FILE", "Draw tokens and speed-up against alpha, as PNG or SVG.")
    ] = None,
) -> None:
    """Work out what speculation can gain.

    With --model or --parameters, estimate how fast memory lets that model decode.
    """
    if plot is not None:
        check_plot_path(plot)
    alphas, gammas = alpha or ALPHAS, gamma or GAMMAS
    cost = COST_RATIO if cost_ratio is None else cost_ratio
    report: dict[str, Any] = {
        "cost_ratio": cost,
        "rates": [_predict(rate, gammas, cost) for rate in alphas],
    }
    work = _workload(
        model,
        parameters=parameters,
        layers=layers,
        kv_width=kv_width,
        bytes_per_weight=bytes_per_weight,
        bandwidth=bandwidth,
        flops=flops,
        batch=batch,
        context=context,
    )
    if as_json:
        memory = asdict(work) | asdict(estimate(work)) if work else None
        console.print_json(report | {"memory": memory})
    else:
        if work is None or alpha or gamma or cost_ratio is not None:
            _print_rates(report["rates"], gammas, cost)
        if work is not None:
            _print_estimate(work, estimate(work))
    if plot is not None:
        plot_theory(plot, alphas, gammas, cost)


def _predict(alpha: float, gammas: Sequence[int], cost: float) -> dict[str, Any]:
    def at(gamma: int) -> dict[str, float]:
        return {
            "gamma": gamma,
            "expected_tokens": theory.expected_tokens(alpha, gamma),
            "speedup": theory.speedup(alpha, gamma, cost),
        }

    best = theory.best_gamma(alpha, cost)
    return {"alpha": alpha, "drafts": [at(gamma) for gamma in gammas], "best": at(best)}


def _workload(model: str | None, **flags: float | None) -> Workload | None:
    given = {name: value for name, value in flags.items() if value is not None}
    if model is None and "parameters" not in given:
        if given:
            flag = next(iter(given)).replace("_", "-")
            raise ForerunError(f"--{flag} is for the memory estimate; add --model or --parameters")
        return None
    fields: dict[str, Any] = MACHINE | ({} if model is None else _sizes(model)) | given
    return Workload(**fields)


def _sizes(model: str) -> dict[str, float]:
    from forerun.checkpoint.source import open_checkpoint
    from forerun.models.spec import Attention

    checkpoint = open_checkpoint(model, config_only=True)
    try:
        spec = checkpoint.spec
    except UnsupportedError as error:
        raise ForerunError(
            f"cannot count the weights of {model} from its config ({error.feature}); in place of "
            "--model, give --parameters, --layers and --kv-width"
        ) from None
    mixers = (layer.mixer for layer in spec.layers)
    kv_values = sum(m.num_kv_heads * m.head_dim for m in mixers if isinstance(m, Attention))
    return {
        "parameters": spec.active_parameters,
        "layers": len(spec.layers),
        "kv_width": max(1, kv_values // len(spec.layers)),
        "bytes_per_weight": checkpoint.bytes_per_weight(),
    }


def _print_rates(rates: Sequence[dict[str, Any]], gammas: Sequence[int], cost: float) -> None:
    def cells(rate: dict[str, Any], key: str) -> list[str]:
        return [f"{rate['alpha']:g}", *(f"{draft[key]:.2f}" for draft in rate["drafts"])]

    columns = ["α", *(f"γ = {gamma}" for gamma in gammas)]
    console.print_table(
        "Tokens from one target pass", columns, (cells(rate, "expected_tokens") for rate in rates)
    )
    console.print_table(
        f"Speed-up at c = {cost:g}",
        [*columns, "best γ", "its speed-up"],
        (
            [*cells(rate, "speedup"), rate["best"]["gamma"], f"{rate['best']['speedup']:.2f}"]
            for rate in rates
        ),
    )


def _print_estimate(work: Workload, limit: Estimate) -> None:
    rows = [("weights", _scaled(limit.weight_bytes, "B"))]
    if limit.cache_bytes_per_token:
        rows.append(("KV cache for one token", _scaled(limit.cache_bytes_per_token, "B")))
    if work.context:
        cache = f"KV cache for {work.batch:,} × {work.context:,} tokens"
        rows.append((cache, _scaled(limit.cache_bytes, "B")))
        rows.append(("reading the cache", _milliseconds(limit.read_cache_s)))
    rows += [
        ("reading the weights", _milliseconds(limit.read_weights_s)),
        ("arithmetic", _milliseconds(limit.arithmetic_s)),
        ("time per token", _milliseconds(limit.token_s)),
        ("tokens/s", _rounded(limit.tokens_per_s)),
        ("arithmetic used", f"{_rounded(100 * limit.arithmetic_share, 2)}%"),
        ("compute-bound from", f"{_rounded(limit.compute_bound_rows)} rows a pass"),
    ]
    machine = f"{_scaled(work.bandwidth, 'B/s')} and {_scaled(work.flops, 'FLOP/s')}"
    console.print_table(
        f"Plain decoding of {work.parameters:,.0f} weights at {machine}",
        [f"batch of {work.batch:,}", "at best"],
        rows,
    )


def _rounded(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def _milliseconds(seconds: float) -> str:
    return f"{_rounded(1000 * seconds)} ms"


def _scaled(value: float, unit: str) -> str:
    power = sum(value >= 1000**power for power in range(1, 6))
    return f"{_rounded(value / 1000**power)} {' kMGTP'[power].strip()}{unit}"
