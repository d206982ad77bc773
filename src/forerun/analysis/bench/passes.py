"""What one pass of the target costs at each row count, beside what the memory could deliver."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from forerun.backends.interface import Model, chain
from forerun.backends.native.machine import memory_bandwidth
from forerun.backends.prefill import prefill
from forerun.errors import ForerunError

MAX_ROWS = 16
ROUNDS = 20
_BANDWIDTH_ROUNDS = 0, ROUNDS // 2, ROUNDS - 1  # the best of these counts, as for passes
_CACHED_TOKENS = 64  # a short prompt, so that attention has something to read


@dataclass(frozen=True, kw_only=True)
class PassCost:
    rows: int
    best_s: float
    median_s: float


@dataclass(frozen=True, kw_only=True)
class PassTimings:
    passes: list[PassCost]
    weight_bytes: int  # that one row reads
    weight_bytes_per_s: float  # in the best one-row pass
    memory_bytes_per_s: float | None  # None when the weights are not in the host's memory


def measure_passes(
    model: Model, threads: int, on_round: Callable[[], None] = lambda: None
) -> PassTimings:
    """Time passes with logits for every row. Each round takes every row count in turn."""
    info = model.info
    if not info.rollback:
        raise ForerunError(f"{info.name} cannot repeat a pass, so its pass costs cannot be timed")
    max_rows = min(MAX_ROWS, info.context - 1)
    cached = min(_CACHED_TOKENS, info.context - max_rows)
    tokens = [index % info.vocab_size for index in range(cached + max_rows)]
    cache = model.new_cache()
    prefill(model, cache, tokens[:cached])

    bandwidths = []
    seconds: dict[int, list[float]] = {rows: [] for rows in range(1, max_rows + 1)}
    for index in range(ROUNDS):
        if info.on_cpu and index in _BANDWIDTH_ROUNDS:
            bandwidths.append(memory_bandwidth(threads))
        for rows, samples in seconds.items():
            segment = chain(cache, tokens[cached : cached + rows], range(rows))
            start = perf_counter()
            model.forward([segment])
            samples.append(perf_counter() - start)
            cache.truncate(cached)
        on_round()
    return PassTimings(
        passes=[PassCost(rows=n, best_s=min(s), median_s=median(s)) for n, s in seconds.items()],
        weight_bytes=int(info.pass_bytes()),
        weight_bytes_per_s=info.pass_bytes() / min(seconds[1]),
        memory_bytes_per_s=max(bandwidths, default=None),
    )
