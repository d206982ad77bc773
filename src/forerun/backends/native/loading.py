"""From a checkpoint to a native model."""

from forerun import _kernels
from forerun.backends.native import machine
from forerun.backends.native.llama import read_llama
from forerun.backends.native.matrix import BYTES_PER_WEIGHT
from forerun.backends.native.model import NativeModel
from forerun.checkpoint.architecture import Architecture
from forerun.checkpoint.source import Checkpoint
from forerun.errors import ForerunError

_WORKING_BYTES = 128 * 2**20  # activations, logits and a short cache


def load_model(
    checkpoint: Checkpoint, *, dtype: str, threads: int, cache_dtype: str | None = None
) -> NativeModel:
    architecture = Architecture.from_config(checkpoint.config, checkpoint.name)
    if architecture.head_dim > _kernels.MAX_HEAD_DIM:
        raise ForerunError(
            f"{checkpoint.name} has heads of {architecture.head_dim} dimensions, and the native "
            f"back end takes at most {_kernels.MAX_HEAD_DIM}. Use --backend torch."
        )
    expected = (architecture.dtype or "bf16") if dtype == "auto" else dtype
    _check_memory(checkpoint.name, architecture, expected)  # before anything large is downloaded
    weights = checkpoint.weights()
    if dtype == "auto":
        shape = (architecture.hidden_size, architecture.intermediate_size)
        dtype = weights.require("model.layers.0.mlp.down_proj.weight", shape).dtype
        _check_memory(checkpoint.name, architecture, dtype)
    try:
        llama = read_llama(architecture, weights, dtype, threads)
    except MemoryError:
        raise ForerunError(
            f"Memory ran out while loading {checkpoint.name} in {dtype}. Use a smaller --dtype."
        ) from None
    cache_dtype = cache_dtype or ("f32" if dtype == "f32" else "f16")
    return NativeModel(checkpoint.name, llama, dtype, cache_dtype, threads)


def _check_memory(name: str, architecture: Architecture, dtype: str) -> None:
    def size(dtype: str) -> float:
        tables = architecture.vocab_size * architecture.hidden_size * (2 - architecture.tied)
        finer = tables * max(0.0, BYTES_PER_WEIGHT["q8"] - BYTES_PER_WEIGHT[dtype])
        return architecture.num_parameters * BYTES_PER_WEIGHT[dtype] + finer + _WORKING_BYTES

    available = machine.available_memory()
    if size(dtype) <= available:
        return
    fits = next((smaller for smaller in ("bf16", "q8", "q4") if size(smaller) <= available), None)
    remedy = (
        f"Use --dtype {fits}, which needs {size(fits) / 1e9:.1f} GB."
        if fits
        else f"Even --dtype q4 needs {size('q4') / 1e9:.1f} GB: free some, or use a smaller model."
    )
    raise ForerunError(
        f"{name} needs {size(dtype) / 1e9:.1f} GB of memory in {dtype}, and "
        f"{available / 1e9:.1f} GB is available. {remedy}"
    )
