"""Flag any instruction set on which a pass of fewer rows costs more than one of more rows.

    python benchmarks/row_costs.py [--model MODEL] [--dtypes bf16 q8 q4] [--kernels NAME ...]

That is the sign of a tile or a prefetch that suits the processor badly. It exits with 1 if it
flags any. Row counts take turns, and are compared turn by turn, since a machine's speed drifts.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import combinations
from random import Random
from time import perf_counter

import numpy as np

from forerun import _kernels
from forerun.backends.interface import Model, chain
from forerun.backends.prefill import prefill
from forerun.backends.select import load_model
from forerun.checkpoint.source import open_checkpoint
from forerun.settings import DEFAULT_MODEL, Settings

ROWS = range(1, 17)
CACHED_TOKENS = 64
MARGIN = 1.05  # fewer rows are flagged if they are slower by this in three turns of four


def time_passes(model: Model, turns: int) -> dict[int, list[float]]:
    prefill(model, cache := model.new_cache(), range(CACHED_TOKENS))
    seconds: dict[int, list[float]] = {rows: [] for rows in ROWS}
    for turn in range(turns):
        for rows in Random(turn).sample(ROWS, len(ROWS)):
            start = perf_counter()
            model.forward([chain(cache, range(rows), range(rows))])
            seconds[rows].append(perf_counter() - start)
            cache.truncate(CACHED_TOKENS)
    return seconds


def inversions(seconds: dict[int, list[float]]) -> Iterator[str]:
    for fewer, more in combinations(seconds, 2):
        ratios = np.divide(seconds[fewer], seconds[more])
        if np.quantile(ratios, 0.25) > MARGIN:
            yield f"{fewer} rows take {np.median(ratios):.2f} times as long as {more}"


def main() -> None:
    known = _kernels.instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "q8", "q4"])
    parser.add_argument("--kernels", nargs="+", choices=known, default=known[:-1] or known)
    parser.add_argument("--turns", type=int, default=12)
    args = parser.parse_args()
    print(f"{'median ms by rows':18}", *(f"{rows:5}" for rows in ROWS))
    flagged = False
    for dtype in args.dtypes:
        model = load_model(open_checkpoint(args.model), Settings(), dtype)
        for name in args.kernels:
            _kernels.use_instruction_set(name)
            seconds = time_passes(model, args.turns)
            print(f"{name:12} {dtype:5}", *(f"{1e3 * np.median(s):5.0f}" for s in seconds.values()))
            for inversion in inversions(seconds):
                print(f"  FLAGGED: {inversion}")
                flagged = True
    sys.exit(int(flagged))


if __name__ == "__main__":
    main()
