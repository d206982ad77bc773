"""Devices: their names, their memory, and the attention kernels that are slow or wrong on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from forerun.errors import ForerunError

T = TypeVar("T")


class OutOfMemoryError(ForerunError, MemoryError):
    """The device is full. Nothing has changed, so other requests can go on."""


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ForerunError(f"{name!r} is not a device; use cpu, cuda, cuda:N or mps") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    if (
        accelerator is None
        or accelerator.type != device.type
        or not torch.accelerator.is_available()
    ):
        raise ForerunError(
            f"torch {torch.__version__} finds no {device.type} device; use --device cpu, "
            "or install the driver and a build of torch that supports it"
        )
    if (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise ForerunError(
            f"there is no {name}; choose {device.type}:0 to {device.type}:{count - 1}"
        )
    return device


def free_bytes(device: torch.device) -> int | None:
    """Room for caches on a device, counting what torch holds in reserve. None for host memory."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return None


def within_memory(work: Callable[[], T], remedy: str) -> T:
    """Return `work()`, or raise OutOfMemoryError."""
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an exception class for this; MPS and the CPU say it in words.
        said = "out of memory" in str(error) or "can't allocate memory" in str(error)
        if not (said or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
    # Raised out here, so that no traceback keeps the tensors of the failed work alive.
    raise OutOfMemoryError(f"the device ran out of memory; {remedy}")


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """torch's thread count belongs to the process, so put the caller's back afterwards."""
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if before != threads:
            torch.set_num_threads(before)


def safe_attention(device: torch.device) -> AbstractContextManager[object]:
    """Run a model on `device` inside this. It covers a model's own attention as well as ours."""
    if device.type == "cuda":
        return _without_cudnn()
    return _ContiguousAttention() if device.type == "mps" else nullcontext()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """torch prefers cuDNN on an H100, and cuDNN builds a plan for each new length of the keys."""
    # The setting belongs to the process, so put the caller's back afterwards.
    before = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


class _ContiguousAttention(TorchFunctionMode):
    """MPS misreads views, such as those of our caches (PyTorch's issues 163597 and 181133)."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            args = [_contiguous(value) for value in args]
            kwargs = {name: _contiguous(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, torch.Tensor) else value
