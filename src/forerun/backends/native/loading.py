"""From a checkpoint to a native model."""

from forerun.backends.native import machine
from forerun.backends.native.matrix import BYTES_PER_WEIGHT
from forerun.backends.native.model import NativeModel
from forerun.backends.native.tensors import ModelTensors
from forerun.checkpoint.source import Checkpoint
from forerun.errors import ForerunError
from forerun.models.describe import describe
from forerun.models.spec import ModelSpec

_WORKING_BYTES = 128 * 2**20  # activations, logits and a short cache


def load_model(
    checkpoint: Checkpoint,
    *,
    dtype: str,
    threads: int,
    memory: int | None = None,
    cache_dtype: str | None = None,
) -> NativeModel:
    name, spec = checkpoint.name, describe(checkpoint.config, checkpoint.name)
    expected = (spec.dtype or "bf16") if dtype == "auto" else dtype
    _check_memory(name, spec, expected, memory)  # before anything large is downloaded
    tensors = ModelTensors(spec, checkpoint.weights(), dtype, threads)
    _check_memory(name, spec, tensors.dtype, memory)
    cache_dtype = cache_dtype or ("f32" if tensors.dtype == "f32" else "f16")
    try:
        return NativeModel(name, spec, tensors, cache_dtype, threads)
    except MemoryError:
        raise ForerunError(
            f"Memory ran out while loading {name} in {tensors.dtype}. Use a smaller --dtype."
        ) from None


def _check_memory(name: str, spec: ModelSpec, dtype: str, budget: int | None) -> None:
    working = _WORKING_BYTES if budget is None else 0

    def size(dtype: str) -> float:
        finer = spec.table_parameters * max(0.0, BYTES_PER_WEIGHT["q8"] - BYTES_PER_WEIGHT[dtype])
        return spec.num_parameters * BYTES_PER_WEIGHT[dtype] + finer + working

    available = machine.available_memory() if budget is None else budget
    if size(dtype) <= available:
        return
    fits = next((smaller for smaller in ("bf16", "q8", "q4") if size(smaller) <= available), None)
    remedy = (
        f"Use --dtype {fits}, which needs {_amount(size(fits))}."
        if fits
        else f"Even --dtype q4 needs {_amount(size('q4'))}: free some, or use a smaller model."
    )
    raise ForerunError(
        f"{name} needs {_amount(size(dtype))} of memory in {dtype}, and {_amount(available)} is "
        f"{'available (--memory overrides that)' if budget is None else 'left of --memory'}. "
        f"{remedy}"
    )


def _amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
