"""The ops of each kind of mixer, up to its output gate. Each returns the buffer with its result."""

import numpy as np

from forerun import _kernels
from forerun._kernels import Sight, Stores
from forerun.backends.native.cache import CacheLayout
from forerun.backends.native.recorder import Recorder
from forerun.models.spec import (
    Attention,
    Convolution,
    DeltaNet,
    Linear,
    Mixer,
    Norm,
    ShortConvolution,
)

_LENGTH_EPS = 1e-6  # added to the squared length of a delta net's queries and keys


def mix(mixer: Mixer, ops: Recorder, x: int, cache: CacheLayout, layer: int) -> int:
    match mixer:
        case Attention():
            return attend(mixer, ops, x, mixer.pre_norm, cache.attention[layer])
        case ShortConvolution():
            gated = ops.gate(mixer.input_gate, mixer.in_proj, "identity", x, mixer.pre_norm)
            return _convolve(mixer.convolution, ops, gated, cache.convolutions[layer])
        case DeltaNet():
            return _delta_net(mixer, ops, x, cache, layer)
    raise TypeError(f"there are no ops for {type(mixer).__name__}")


def attend(
    a: Attention, ops: Recorder, x: int, norm: Norm | None, part: int, sight: Sight = Sight.causal
) -> int:
    """Attention to norm(x), over this part of the cache."""
    qkv = ops.project("qkv", x, norm, a.q_proj, *_stored(a))
    mixed = ops.buffer("mixed", a.q_proj.outputs)
    _add_attention(a, ops, qkv, mixed, part, a.num_heads, sight)
    return mixed


def remember(a: Attention, ops: Recorder, x: int, norm: Norm | None, part: int) -> None:
    """Only put the keys and values of norm(x) into the cache."""
    stored = ops.project("keys and values", x, norm, *_stored(a))
    _add_attention(a, ops, stored, stored, part, 0, Sight.causal)


def _stored(a: Attention) -> list[Linear]:
    return [linear for linear in (a.k_proj, a.v_proj) if linear]


def _add_attention(
    a: Attention, ops: Recorder, qkv: int, out: int, part: int, heads: int, sight: Sight
) -> None:
    tensors = ops.tensors
    ops.add(
        ops.program.attention,
        qkv,
        out,
        layer=part,
        heads=heads,
        scale=a.scale,
        rope=_kernels.Rope(
            a.rope.frequencies, a.rope.scale, a.rope.query_growth, a.rope.growth_period
        ),
        softcap=a.softcap,
        query_norm=a.q_norm and tensors.norm(a.q_norm),
        key_norm=a.k_norm and tensors.norm(a.k_norm),
        value_norm=a.v_norm and tensors.norm(a.v_norm),
        sinks=tensors.values(a.sinks) if a.sinks and heads else None,
        stores=Stores(len(_stored(a))),
        sight=sight,
    )


def _delta_net(net: DeltaNet, ops: Recorder, x: int, cache: CacheLayout, layer: int) -> int:
    tensors, size = ops.tensors, net.key_dim
    projected = ops.project("qkv", x, net.pre_norm, net.qkv_proj)
    gates = ops.project("gates", x, net.pre_norm, net.strength_proj, net.step_proj)
    qkv = _convolve(net.convolution, ops, projected, cache.convolutions[layer])
    rates = tensors.values(net.rates)
    if net.log_rates:  # in double, so that the last bit of NumPy's exp is lost in rounding
        rates = -np.exp(rates.astype(np.float64)).astype(np.float32)
    to_length_1 = Norm(None, size, _LENGTH_EPS / size, multiplier=size**-0.5)
    norms = (
        tensors.norm(to_length_1, size**-0.5),
        tensors.norm(to_length_1),
        tensors.norm(net.head_norm),
    )
    mixed, step_bias = ops.buffer("mixed", net.o_proj.inputs), tensors.values(net.step_bias)
    ops.add(ops.program.delta, qkv, gates, mixed, cache.deltas[layer], rates, step_bias, *norms)
    return mixed


def _convolve(convolution: Convolution, ops: Recorder, source: int, part: int) -> int:
    weights = ops.tensors.values(convolution.weight)
    bias = convolution.bias and ops.tensors.values(convolution.bias)
    out = ops.buffer("convolved", len(weights))
    ops.add(ops.program.convolve, source, out, part, weights.T.ravel(), bias, convolution.silu)
    return out
