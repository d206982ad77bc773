"""Reading known tokens into a cache, a chunk at a time."""

from collections.abc import Iterator, Sequence

from forerun.arrays import Floats
from forerun.backends.interface import Cache, Model, ModelInfo, chain

CPU_CHUNK, _GPU_CHUNK = 192, 1024


def chunk_tokens(info: ModelInfo) -> int:
    """Enough rows in a pass that reading the weights hardly counts. More only take more memory."""
    return info.chunk_tokens or (CPU_CHUNK if info.on_cpu else _GPU_CHUNK)


def prefill(model: Model, cache: Cache, tokens: Sequence[int]) -> None:
    """Append `tokens` to a cache that has nothing pending, and commit them."""
    for _ in prefill_logits(model, cache, tokens, first=len(tokens)):
        pass


def prefill_logits(
    model: Model, cache: Cache, tokens: Sequence[int], first: int = 0
) -> Iterator[Floats]:
    """The same, yielding each chunk's logits for the tokens from index `first` on."""
    size = chunk_tokens(model.info)
    for start in range(0, len(tokens), size):
        chunk = tokens[start : start + size]
        output = model.forward([chain(cache, chunk, range(max(0, first - start), len(chunk)))])
        cache.commit(range(len(chunk)))
        yield output.logits
