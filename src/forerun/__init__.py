"""Forerun: speculative decoding with the same answer as plain decoding.

The names below and `forerun.theory` are public. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Chunk", "Drafter", "Engine", "ForerunError", "Reply", "load", "theory"]

if TYPE_CHECKING:
    from forerun import theory
    from forerun.api import Engine, load
    from forerun.drafters.plugin import Plugin as Drafter
    from forerun.engine.results import Chunk, Reply
    from forerun.errors import ForerunError
else:
    # Imported on first use: the command starts here, and cannot handle Ctrl-C until this is done.
    def __getattr__(name: str) -> object:
        homes = {
            "Chunk": ("engine.results", "Chunk"),
            "Drafter": ("drafters.plugin", "Plugin"),
            "Engine": ("api", "Engine"),
            "ForerunError": ("errors", "ForerunError"),
            "Reply": ("engine.results", "Reply"),
            "load": ("api", "load"),
        }
        if name == "theory":
            return import_module("forerun.theory")
        if name not in homes:
            raise AttributeError(f"module 'forerun' has no attribute {name!r}")
        module, attribute = homes[name]
        return getattr(import_module(f"forerun.{module}"), attribute)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
