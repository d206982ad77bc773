"""Top-k, top-p and min-p.

Only comparisons, sorting and sums in a fixed order are used, since the result decides seeded tokens
and must not differ by processor.
"""

import numpy as np

from forerun.arrays import Floats


def truncate(probs: Floats, top_k: int, top_p: float, min_p: float) -> Floats:
    """Apply the filters in that order, and normalise. Tokens tied with the last one kept stay."""
    has_top_k = 0 < top_k < len(probs)
    if not has_top_k and top_p >= 1 and min_p <= 0:
        return probs
    peak = probs.max()
    floor = np.partition(probs, -top_k)[-top_k] if has_top_k else np.float32(0)
    if has_top_k:
        ids = np.flatnonzero(probs >= floor)
    else:  # together, tokens this unlikely weigh less than top-p drops, so they need no sorting
        ids = np.flatnonzero(probs >= peak * np.float32(max(min_p, (1 - top_p) / len(probs))))
    if top_p < 1:
        ranked = np.sort(probs[ids])[::-1]
        mass = np.cumsum(ranked, dtype=np.float64)
        needed = top_p * (mass[-1] if has_top_k else 1.0)
        floor = ranked[min(int(np.searchsorted(mass, needed)), len(ranked) - 1)]
    ids = ids[probs[ids] >= max(floor, peak * np.float32(min_p))]
    kept = np.zeros_like(probs)
    kept[ids] = probs[ids] / np.cumsum(probs[ids], dtype=np.float64)[-1]
    return kept
