"""Which back end runs a checkpoint. Only that one is imported."""

import importlib.util

from forerun.backends.interface import Model
from forerun.backends.native import loading as native
from forerun.backends.native.machine import default_threads
from forerun.checkpoint.architecture import Architecture, is_native
from forerun.checkpoint.source import Checkpoint
from forerun.errors import ForerunError

QUANTIZED = ("q8", "q4")


def is_gpu(device: str | None) -> bool:
    return device is not None and device.partition(":")[0] != "cpu"


def choose_backend(checkpoint: Checkpoint, *, dtype: str, backend: str, device: str | None) -> str:
    """The answer does not depend on what is installed, so installing torch changes no result."""
    if backend == "native" and is_gpu(device):
        raise ForerunError(
            f"The native back end runs on the CPU. For {device}, use --backend auto."
        )
    if backend == "native" or not isinstance(checkpoint.config.get("model_type"), str):
        Architecture.from_config(checkpoint.config, checkpoint.name)  # says why not, if not
        return "native"
    if backend == "torch":
        reason = "--backend torch"
    elif is_gpu(device):
        reason = f"--device {device}"
    elif not is_native(checkpoint.config):
        reason = f"{checkpoint.name} ({checkpoint.config.get('model_type')!r:.40})"
    else:
        return "native"
    if dtype in QUANTIZED:
        raise ForerunError(
            f"{dtype} needs the native back end, but {reason} needs torch. Use f32, bf16 or f16."
        )
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ForerunError(
            f'{reason} needs the torch back end. In the Forerun checkout: pip install ".[torch]"'
        )
    return "torch"


def load_model(
    checkpoint: Checkpoint,
    *,
    dtype: str = "auto",
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> Model:
    threads = threads or default_threads()
    if choose_backend(checkpoint, dtype=dtype, backend=backend, device=device) == "native":
        return native.load_model(checkpoint, dtype=dtype, threads=threads)
    from forerun.backends.torch import loading

    return loading.load_model(
        checkpoint, dtype=dtype, device=device, threads=threads, trust_remote_code=trust_remote_code
    )
