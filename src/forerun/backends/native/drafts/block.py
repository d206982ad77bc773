"""From a `BlockSpec` to its programs."""

from forerun._kernels import Sight
from forerun.backends.native.cache_layout import CacheLayout
from forerun.backends.native.drafts.network import Network
from forerun.backends.native.lowering import after_mixing, scale_output
from forerun.backends.native.mixers import attend, remember
from forerun.backends.native.tensors import ModelTensors
from forerun.models.drafts.spec import BlockSpec


def lower_block(
    spec: BlockSpec, layout: CacheLayout, tensors: ModelTensors, threads: int
) -> Network:
    """Reading takes fused taps. Guessing takes a block's embeddings, and gives its states."""
    network, size = Network(spec.fusion, layout, tensors, threads), spec.norm.size
    context = network.reading.input(size)
    for index, a in enumerate(spec.attentions):
        remember(a, network.reading.ops, context, spec.context_norm, layout.attention[index])

    ops, x = network.guessing.ops, network.guessing.input(size)
    for index, (layer, a) in enumerate(zip(spec.layers, spec.attentions, strict=True)):
        sight = Sight.causal if spec.causal[index] else Sight.all
        after_mixing(layer, ops, x, attend(a, ops, x, a.pre_norm, layout.attention[index], sight))
        scale_output(layer, ops, x)
    ops.add(ops.program.select, x)
    ops.add(ops.program.normalize, x, x, tensors.norm(spec.norm))
    network.guessing.result(x, size)
    return network
