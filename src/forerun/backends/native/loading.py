"""From a checkpoint to a native model."""

import logging

from forerun.backends.native import machine
from forerun.backends.native.matrix import BYTES_PER_WEIGHT, repacked_bytes
from forerun.backends.native.model import NativeModel
from forerun.backends.native.tensors import ModelTensors
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.weights import FLOATS
from forerun.errors import ForerunError
from forerun.models.spec import ModelSpec

_log = logging.getLogger("forerun")
_WORKING_BYTES = 128 * 2**20  # activations, logits and a short cache


def load_model(
    checkpoint: Checkpoint,
    *,
    dtype: str,
    threads: int,
    memory: int | None = None,
    cache_dtype: str | None = None,
) -> NativeModel:
    name, spec = checkpoint.name, checkpoint.spec
    if checkpoint.quantized and dtype not in FLOATS:
        if dtype != "auto":
            _log.warning(f"{name} is quantised already, so {dtype} is not applied to it.")
        _check_quantized_memory(checkpoint, memory)
        tensors = ModelTensors(spec, checkpoint.weights(), "auto", threads)
    else:
        expected = (spec.dtype or "bf16") if dtype == "auto" else dtype
        _check_memory(name, spec, expected, memory)  # before anything large is downloaded
        tensors = ModelTensors(spec, checkpoint.weights(), dtype, threads)
        _check_memory(name, spec, tensors.dtype, memory)
    cache_dtype = cache_dtype or ("f32" if tensors.dtype == "f32" else "f16")
    try:
        return NativeModel(name, spec, tensors, cache_dtype, threads)
    except MemoryError:
        raise ForerunError(
            f"Memory ran out while loading {name} in {tensors.dtype}. Use a smaller "
            f"{'quantisation' if checkpoint.quantized else '--dtype'}."
        ) from None


def _check_memory(name: str, spec: ModelSpec, dtype: str, budget: int | None) -> None:
    def size(dtype: str) -> float:
        finer = spec.table_parameters * max(0.0, BYTES_PER_WEIGHT["q8"] - BYTES_PER_WEIGHT[dtype])
        return spec.num_parameters * BYTES_PER_WEIGHT[dtype] + finer + _working_bytes(budget)

    if size(dtype) <= (available := _available(budget)):
        return
    fits = next((smaller for smaller in ("bf16", "q8", "q4") if size(smaller) <= available), None)
    remedy = (
        f"Use --dtype {fits}, which needs {_amount(size(fits))}."
        if fits
        else f"Even --dtype q4 needs {_amount(size('q4'))}: free some, or use a smaller model."
    )
    raise _too_large(name, size(dtype), f"in {dtype}", budget, remedy)


def _check_quantized_memory(checkpoint: Checkpoint, budget: int | None) -> None:
    size = sum(map(repacked_bytes, checkpoint.weights().values())) + _working_bytes(budget)
    if size > _available(budget):
        remedy = "Free some, or choose a smaller quantisation or model."
        raise _too_large(checkpoint.name, size, "as it is", budget, remedy)


def _working_bytes(budget: int | None) -> int:
    return _WORKING_BYTES if budget is None else 0


def _available(budget: int | None) -> int:
    return machine.available_memory() if budget is None else budget


def _too_large(name: str, size: float, form: str, budget: int | None, remedy: str) -> ForerunError:
    return ForerunError(
        f"{name} needs {_amount(size)} of memory {form}, and {_amount(_available(budget))} is "
        f"{'available (--memory overrides that)' if budget is None else 'left of --memory'}. "
        f"{remedy}"
    )


def _amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
