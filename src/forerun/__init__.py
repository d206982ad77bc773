"""Forerun: speculative decoding with the same answer as plain decoding.

The names below and `forerun.theory` are public. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Chunk", "Drafter", "Engine", "ForerunError", "Reply", "load", "theory"]

if TYPE_CHECKING:
    from forerun import theory
    from forerun.api import Chunk, Drafter, Engine, ForerunError, Reply, load
else:
    # Imported on first use: the command starts here, and cannot handle Ctrl-C until this is done.
    def __getattr__(name: str) -> object:
        if name == "theory":
            return import_module("forerun.theory")
        if name not in __all__:
            raise AttributeError(f"module 'forerun' has no attribute {name!r}")
        return getattr(import_module("forerun.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
