"""The mathematics of speculative decoding (Leviathan, Kalman and Matias 2023).

`alpha` is the chance that a drafted token is kept, taken to be the same at every position, and
`gamma` is the number of tokens drafted for one pass of the target. Arguments are scalars or arrays
that broadcast together; scalars give Python numbers. A value out of range raises ForerunError.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from forerun.errors import ForerunError

__all__ = [
    "acceptance_rate",
    "accepted_length_pmf",
    "best_gamma",
    "expected_tokens",
    "operations",
    "residual",
    "speedup",
]

_Reals = NDArray[np.float64]

_MAX_GAMMA = 1_000_000
_SUM_TOLERANCE = 1e-3  # room for a softmax that was rounded to 16 bits
_TIE = 1e-12  # a relative gain this small is rounding


def acceptance_rate(p: ArrayLike, q: ArrayLike) -> Any:
    """The chance Σ min(p, q) that a token drawn from the draft's q is kept by the target's p.

    Distributions lie along the last axis.
    """
    p, q = _distributions(p, q)
    kept = np.minimum(p, q).sum(axis=-1)
    refused = np.maximum(q - p, 0).sum(axis=-1)
    # The divisor is 1 but for rounding, and makes equal distributions give exactly 1.
    return _unwrap(kept / (kept + refused))


def residual(p: ArrayLike, q: ArrayLike) -> _Reals:
    """The distribution max(0, p − q), normalised, that replaces a refused token.

    Distributions lie along the last axis. Where p equals q nothing is refused, and this is p.
    """
    p, q = _distributions(p, q)
    excess = np.maximum(p - q, 0)
    mass = excess.sum(axis=-1, keepdims=True)
    return np.asarray(np.divide(excess, mass, out=p.copy(), where=mass > 0))


def accepted_length_pmf(alpha: ArrayLike, gamma: ArrayLike) -> _Reals:
    """The chance that exactly k drafted tokens are kept, along a new last axis of k = 0 to gamma.

    A pass yields k + 1 tokens. With several gammas, the axis runs to the largest.
    """
    alpha, gamma = _together(alpha=_chance(alpha), gamma=_length("gamma", gamma))
    alpha, gamma = alpha[..., None], gamma[..., None]
    k = np.arange(gamma.max(initial=0) + 1)
    return np.asarray(alpha**k * np.where(k < gamma, 1 - alpha, k == gamma))


def expected_tokens(alpha: ArrayLike, gamma: ArrayLike) -> Any:
    """The mean number of tokens from one pass of the target: (1 − α^(γ+1)) / (1 − α)."""
    return _unwrap(_tokens(*_together(alpha=_chance(alpha), gamma=_length("gamma", gamma))))


def speedup(alpha: ArrayLike, gamma: ArrayLike, cost_ratio: ArrayLike) -> Any:
    """The gain in speed over plain decoding, if a draft step takes `cost_ratio` target passes.

    It assumes that scoring gamma + 1 tokens takes as long as scoring one.
    """
    alpha, gamma, cost = _together(
        alpha=_chance(alpha),
        gamma=_length("gamma", gamma),
        cost_ratio=_ratio("cost_ratio", cost_ratio),
    )
    return _unwrap(_tokens(alpha, gamma) / (gamma * cost + 1))


def best_gamma(alpha: ArrayLike, cost_ratio: ArrayLike, *, max_gamma: int = 64) -> Any:
    """The draft length with the greatest `speedup`: the smallest of equals, so 0 if none pays."""
    alpha, cost, high = _together(
        alpha=_chance(alpha),
        cost_ratio=_ratio("cost_ratio", cost_ratio),
        max_gamma=_length("max_gamma", max_gamma),
    )
    # The speed-up rises and then falls, so bisect for the first length at which one more token
    # does not pay. Comparing that token's gain with its cost stays accurate where the speed-ups
    # themselves agree to every digit.
    free = (cost == 0) & (alpha > 0)  # always pays, even once the gain underflows
    low = np.zeros_like(high)
    while (low < high).any():
        gamma = (low + high) // 2
        gain = alpha ** (gamma + 1) * (gamma * cost + 1)
        pays = (gamma < high) & (free | (gain > cost * _tokens(alpha, gamma) * (1 + _TIE)))
        low, high = np.where(pays, gamma + 1, low), np.where(pays, high, gamma)
    return _unwrap(low.astype(np.int64))


def operations(alpha: ArrayLike, gamma: ArrayLike, ops_ratio: ArrayLike) -> Any:
    """The factor by which arithmetic grows, if the draft does `ops_ratio` of the target's."""
    alpha, gamma, ops = _together(
        alpha=_chance(alpha),
        gamma=_length("gamma", gamma),
        ops_ratio=_ratio("ops_ratio", ops_ratio),
    )
    return _unwrap((gamma * ops + gamma + 1) / _tokens(alpha, gamma))


def _tokens(alpha: _Reals, gamma: _Reals) -> _Reals:
    """1 + α + ... + α^γ, in a form that loses no digits as α nears 1."""
    inside = np.where((alpha > 0) & (alpha < 1), alpha, 0.5)  # keeps the unused branch finite
    kept = inside * -np.expm1(gamma * np.log(inside)) / (1 - inside)
    return np.asarray(1 + np.where(alpha == inside, kept, alpha * gamma))


def _numbers(name: str, values: ArrayLike, high: float, wanted: str) -> _Reals:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ForerunError(f"{name} must be an array with rows of one length") from None
    if array.dtype.kind not in "iuf":
        raise ForerunError(f"{name} must be {wanted}")
    array = array.astype(np.float64)
    wrong = ~(np.isfinite(array) & (array >= 0) & (array <= high))
    if wrong.any():
        raise ForerunError(f"{name} must be {wanted}, not {array[wrong][0]:.10g}")
    return array


def _chance(alpha: ArrayLike) -> _Reals:
    return _numbers("alpha", alpha, 1, "a number from 0 to 1")


def _ratio(name: str, ratio: ArrayLike) -> _Reals:
    return _numbers(name, ratio, np.inf, "a finite number, 0 or more")


def _length(name: str, length: ArrayLike) -> _Reals:
    wanted = f"a whole number from 0 to {_MAX_GAMMA:,}"
    array = _numbers(name, length, _MAX_GAMMA, wanted)
    if (broken := array % 1 != 0).any():
        raise ForerunError(f"{name} must be {wanted}, not {array[broken][0]:.10g}")
    return array


def _distributions(p: ArrayLike, q: ArrayLike) -> tuple[_Reals, ...]:
    checked = {}
    for name, values in (("p", p), ("q", q)):
        probs = _numbers(name, values, 1, "probabilities from 0 to 1")
        total = probs.sum(axis=-1, keepdims=True) if probs.ndim else np.zeros(1)
        if (abs(total - 1) > _SUM_TOLERANCE).any():
            raise ForerunError(f"{name} must be probabilities that sum to 1 along the last axis")
        checked[name] = probs / total
    sizes = [probs.shape[-1] for probs in checked.values()]
    if sizes[0] != sizes[1]:
        raise ForerunError(f"p and q must cover the same tokens, not {sizes[0]} and {sizes[1]}")
    return _together(**checked)


def _together(**arrays: _Reals) -> tuple[_Reals, ...]:
    try:
        return tuple(np.broadcast_arrays(*arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ForerunError(f"the shapes must broadcast together, but are {shapes}") from None


def _unwrap(array: NDArray[Any]) -> Any:
    return array.item() if array.ndim == 0 else array
