"""The mathematics of speculative decoding (Leviathan, Kalman and Matias 2023).

`alpha` is the chance that a drafted token is kept, taken to be the same at every position, and
`gamma` is the number of tokens drafted for one pass of the target. Arguments are scalars or arrays
that broadcast together; scalars give Python numbers. A value out of range raises ForerunError.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from forerun.declared import Bounds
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

_SUM_TOLERANCE = 1e-3  # room for a softmax that was rounded to 16 bits
_TIE = 1e-12  # a relative gain this small is rounding

# What each argument must be, besides not negative.
_PROBABILITIES = Bounds(lambda x: x <= 1, "probabilities from 0 to 1")
_RATIO = Bounds(np.isfinite, "a finite number, 0 or more")
_LENGTH = Bounds(lambda x: (x <= 1e6) & (x == x.round()), "a whole number from 0 to 1,000,000")
_BOUNDS = {
    "p": _PROBABILITIES,
    "q": _PROBABILITIES,
    "alpha": Bounds(lambda x: x <= 1, "a number from 0 to 1"),
    "gamma": _LENGTH,
    "max_gamma": _LENGTH,
    "cost_ratio": _RATIO,
    "ops_ratio": _RATIO,
}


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
    alpha, gamma = _checked(alpha=alpha, gamma=gamma)
    alpha, gamma = alpha[..., None], gamma[..., None]
    k = np.arange(gamma.max(initial=0) + 1)
    return np.asarray(alpha**k * np.where(k < gamma, 1 - alpha, k == gamma))


def expected_tokens(alpha: ArrayLike, gamma: ArrayLike) -> Any:
    """The mean number of tokens from one pass of the target: (1 − α^(γ+1)) / (1 − α)."""
    return _unwrap(_tokens(*_checked(alpha=alpha, gamma=gamma)))


def speedup(alpha: ArrayLike, gamma: ArrayLike, cost_ratio: ArrayLike) -> Any:
    """The gain in speed over plain decoding, if a draft step takes `cost_ratio` target passes.

    It assumes that scoring gamma + 1 tokens takes as long as scoring one.
    """
    alpha, gamma, cost = _checked(alpha=alpha, gamma=gamma, cost_ratio=cost_ratio)
    return _unwrap(_tokens(alpha, gamma) / (gamma * cost + 1))


def best_gamma(alpha: ArrayLike, cost_ratio: ArrayLike, *, max_gamma: int = 64) -> Any:
    """The draft length with the greatest `speedup`: the smallest of equals, so 0 if none pays."""
    alpha, cost, high = _checked(alpha=alpha, cost_ratio=cost_ratio, max_gamma=max_gamma)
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
    alpha, gamma, ops = _checked(alpha=alpha, gamma=gamma, ops_ratio=ops_ratio)
    return _unwrap((gamma * ops + gamma + 1) / _tokens(alpha, gamma))


def _tokens(alpha: _Reals, gamma: _Reals) -> _Reals:
    """1 + α + ... + α^γ, in a form that loses no digits as α nears 1."""
    inside = np.where((alpha > 0) & (alpha < 1), alpha, 0.5)  # keeps the unused branch finite
    kept = inside * -np.expm1(gamma * np.log(inside)) / (1 - inside)
    return np.asarray(1 + np.where(alpha == inside, kept, alpha * gamma))


def _numbers(name: str, values: ArrayLike) -> _Reals:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ForerunError(f"{name} must be an array with rows of one length") from None
    holds, wording = _BOUNDS[name]
    if array.dtype.kind not in "iuf":
        raise ForerunError(f"{name} must be {wording}")
    array = array.astype(np.float64)
    if (wrong := ~np.logical_and(array >= 0, np.asarray(holds(array)))).any():
        raise ForerunError(f"{name} must be {wording}, not {array[wrong][0]:.10g}")
    return array


def _checked(**arguments: ArrayLike) -> tuple[_Reals, ...]:
    """The arguments as arrays of one shape."""
    arrays = {name: _numbers(name, values) for name, values in arguments.items()}
    try:
        return tuple(np.broadcast_arrays(*arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ForerunError(f"the shapes must broadcast together, but are {shapes}") from None


def _distributions(p: ArrayLike, q: ArrayLike) -> tuple[_Reals, ...]:
    p, q = _normalised("p", p), _normalised("q", q)
    if p.shape[-1] != q.shape[-1]:
        raise ForerunError(f"p and q must cover the same tokens, not {p.shape} and {q.shape}")
    return _checked(p=p, q=q)


def _normalised(name: str, values: ArrayLike) -> _Reals:
    probs = _numbers(name, values)
    total = probs.sum(axis=-1, keepdims=True) if probs.ndim else np.zeros(1)
    if (abs(total - 1) > _SUM_TOLERANCE).any():
        raise ForerunError(f"{name} must be probabilities that sum to 1 along the last axis")
    return np.asarray(probs / total)


def _unwrap(array: NDArray[Any]) -> Any:
    return array.item() if array.ndim == 0 else array
