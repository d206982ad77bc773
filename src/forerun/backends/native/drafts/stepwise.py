"""From a `StepSpec` to its programs, which take embeddings and states."""

from collections.abc import Mapping
from types import MappingProxyType

from forerun._kernels import Rope, Sight
from forerun.backends.native.cache_layout import CacheLayout
from forerun.backends.native.drafts.network import Network, Stage
from forerun.backends.native.lowering import after_mixing, scale_output
from forerun.backends.native.matrix import padded
from forerun.backends.native.mixers import attend, remember
from forerun.backends.native.tensors import ModelTensors
from forerun.models.drafts.spec import StepSpec
from forerun.models.spec import Attention, Layer


def lower_steps(
    spec: StepSpec,
    layout: CacheLayout,
    tensors: ModelTensors,
    threads: int,
    copied: Mapping[int, Layer] = MappingProxyType({}),
) -> Network:
    """Guessing gives what the output layer reads, and the states for the next step.

    If the drafter borrows its cache, reading takes the keys and values of the `copied` layers.
    """
    network = Network(spec.fusion, layout, tensors, threads)
    if not spec.borrows_cache:
        _run_layers(spec, layout, network.reading, only_cache=True)
    for index, layer in copied.items():
        a = layer.mixer
        assert isinstance(a, Attention)
        stored, ops = (
            network.reading.input(2 * padded(a.num_kv_heads * a.head_dim)),
            network.reading.ops,
        )
        ops.add(ops.program.attention, stored, stored, layout.attention[index], 0, 1, Rope([]))
    stage, size = network.guessing, spec.norm.size
    x = _run_layers(spec, layout, stage, only_cache=False)
    normed = stage.ops.buffer("normed", size)
    stage.ops.add(stage.ops.program.normalize, x, normed, tensors.norm(spec.norm))
    stage.result(normed, size)
    state = normed if spec.feeds_normed else x
    if proj := spec.output_proj:
        state, size = stage.ops.project("next state", state, None, proj), proj.outputs
    stage.result(state, size)
    return network


def _run_layers(spec: StepSpec, layout: CacheLayout, stage: Stage, *, only_cache: bool) -> int:
    """Returns the buffer with the residual stream."""
    ops, program = stage.ops, stage.ops.program
    width = spec.input_proj.inputs // 2 if spec.input_proj else spec.norm.size
    embeddings, x, joined = stage.input(width), stage.input(width), program.buffer(2 * width)
    embedding_norm, state_norm = (
        norm and ops.tensors.norm(norm) for norm in (spec.embedding_norm, spec.state_norm)
    )
    ops.add(program.paste, embeddings, joined, 0, embedding_norm)
    ops.add(program.paste, x, joined, width, state_norm)
    if spec.input_proj:
        x = ops.project("stream", joined, None, spec.input_proj)
    elif spec.starts_normed:
        ops.add(program.normalize, x, x, state_norm)

    sight = Sight.committed if spec.borrows_cache else Sight.causal
    for index, (layer, a) in enumerate(zip(spec.layers, spec.attentions, strict=True)):
        source, norm = (x, a.pre_norm) if index or spec.input_proj else (joined, None)
        part = layout.attention[index if a.shares is None else a.shares]
        is_last = index == len(spec.layers) - 1
        if is_last and only_cache:
            remember(a, ops, source, norm, part)
            break
        mixed = attend(a, ops, source, norm, part, sight)
        for buffer in (x, mixed) if is_last else ():
            ops.add(program.select, buffer)
        after_mixing(layer, ops, x, mixed)
        scale_output(layer, ops, x)
    return x
