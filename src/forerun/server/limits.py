"""What the server is willing to take on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    # Of one request
    header_bytes: int = 64 * 2**10
    body_bytes: int = 4 * 2**20
    nesting: int = 64  # levels of JSON objects and arrays
    choices: int = 16  # replies to one request: n times the number of prompts
    stops: int = 64
    stop_chars: int = 256

    # Of all requests together
    connections: int = 1024
    queue: int = 256  # replies under way, waiting or running
    held_body_bytes: int = 64 * 2**20  # bodies that are arriving or being prepared
    held_logprobs: int = 2_000_000  # tokens and their alternatives, at about 100 bytes each

    # Of time
    first_request_s: float = 20.0  # for the headers of a connection's first request
    next_request_s: float = 75.0  # longer than clients keep a connection, or they reuse a dead one
    stall_s: float = 60.0  # for a body to arrive, or for a client to take the next write
    last_read_s: float = 5.0  # for clients to read finished replies when the server is stopping
    keep_alive_s: float = 5.0  # between the comments that keep a quiet stream open
