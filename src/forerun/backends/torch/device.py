"""Devices: their names, their free memory, and running out of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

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
