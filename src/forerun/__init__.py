"""Forerun: speculative decoding with the same answer as plain decoding.

The names below and `forerun.theory` are public. Every other module is private.
"""

from forerun import theory
from forerun.drafters.interface import Drafter
from forerun.engine.api import Engine, load
from forerun.engine.results import Chunk, Reply
from forerun.errors import ForerunError

__all__ = ["Chunk", "Drafter", "Engine", "ForerunError", "Reply", "load", "theory"]
