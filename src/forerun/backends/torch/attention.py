"""Keeps torch's fused attention off the kernels that are slow or wrong on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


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
