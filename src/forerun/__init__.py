"""Forerun: speculative decoding with the same answer as plain decoding."""

from forerun.errors import ForerunError

__all__ = ["ForerunError"]
