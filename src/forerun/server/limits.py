"""What the server is willing to take on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 4 * 2**20
    nesting: int = 64  # levels of JSON objects and arrays
    choices: int = 16  # replies to one request: n times the number of prompts
    stops: int = 64
    stop_chars: int = 256
    queue: int = 256  # replies under way, waiting or running
    stall_s: float = 60.0  # for a body to arrive, or for a client to take the next write
    keep_alive_s: float = 5.0
