"""The two acceptance rules.

Each walks down a draft and yields (token, guess) for every guess that it keeps, then (token, None)
for the one token that the target adds. They are lazy: the target is asked about a guess only once
the caller has taken that guess's token, so rows off the kept path are never processed.
"""

from collections.abc import Callable, Iterator

import numpy as np

from forerun.arrays import Floats
from forerun.sampling.guess import Guess
from forerun.sampling.sampler import FreshRandomness

Walk = Iterator[tuple[int, Guess | None]]


def accept_by_rejection(
    root: Guess, target: Callable[[Guess], Floats], random: FreshRandomness
) -> Walk:
    """Speculative sampling (Leviathan, Kalman and Matias 2023; Chen et al. 2023), over a tree.

    `target(node)` is the target's distribution of the token after `node`.
    """
    node = root
    while True:
        p = target(node)
        for guess in node.children:
            x, q = guess.token, guess.draft_probs
            if random.flip(float(p[x]) / (1.0 if q is None else float(q[x]))):
                node = guess
                yield x, guess
                break
            p = after_refusal(p, q, x)
        else:  # every guess was refused, or there was none and this is the bonus token
            yield random.draw(p), None
            return


def after_refusal(p: Floats, q: Floats | None, x: int) -> Floats:
    """The residual max(0, p - q), normalised. A q of None is the point mass at x."""
    if q is None:
        residual = p.copy()
        residual[x] = 0
    else:
        residual = p - q
        np.maximum(residual, 0, out=residual)
    mass = residual.sum()
    if mass <= 0:  # p equals q, so only rounding can have refused
        return p
    residual /= mass
    return residual


def accept_by_matching(root: Guess, target: Callable[[Guess], int]) -> Walk:
    """Shared noise (Daliri, Musco and Suresh, "Coupling without Communication"), and greedy.

    `target(node)` is the token that the target picks after `node`, with noise that depends only on
    the seed and the place in the reply. The draft decides how far one pass gets, and nothing else.
    """
    node: Guess | None = root
    while node is not None:
        token = target(node)
        node = node.child(token)
        yield token, node
