"""Writing JSON. An iterator is written as a list, so a long list need never exist whole."""

import json
from collections.abc import Iterator

_BLOCK_BYTES = 64 * 2**10


def to_json(value: object) -> bytes:
    """ASCII only, so no character can break the encoding or pass for the end of a line."""
    return json.dumps(value, separators=(",", ":"), default=list).encode()


def json_blocks(value: object) -> Iterator[tuple[bytes, bool]]:
    """`to_json(value)` in blocks that are quick to make, each with whether more will follow."""
    block = bytearray()
    for piece in _pieces(value):
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block), True
            block.clear()
        block += piece
    yield bytes(block), False


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for i, (key, item) in enumerate(value.items()):
            yield (b"," if i else b"") + to_json(key) + b":"
            yield from _pieces(item)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for i, item in enumerate(value):
            yield b"," if i else b""
            # An iterator's items are small and many, so each is left to the fast encoder.
            yield from _pieces(item) if isinstance(value, list) else [to_json(item)]
        yield b"]"
    else:
        yield to_json(value)
