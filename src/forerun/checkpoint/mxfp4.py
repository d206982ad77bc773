"""MXFP4 as safetensors files hold it: the nibbles in NAME_blocks, and the scales in NAME_scales."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.weights import Tensor, Weights, damaged

_BLOCK = 32  # values, in half as many bytes


@dataclass(frozen=True, kw_only=True)
class _Joined(Tensor):
    """Reads as GGUF's MXFP4 does."""

    scales: Tensor

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.path, self.scales.path

    def _read_stored(self, first_row: int, buffer: NDArray[np.uint8]) -> None:
        blocks = buffer.reshape(-1, 1 + _BLOCK // 2)
        first, count = first_row * (self.shape[-1] // _BLOCK), len(blocks)
        scales, pairs = np.empty(count, np.uint8), np.empty((count, _BLOCK // 2), np.uint8)
        self.scales.read_bytes(first, scales)
        self.read_bytes(first * _BLOCK // 2, pairs.ravel())
        # A byte here holds two neighbours. In GGUF, it holds one value of each half of the block.
        early, late = (np.ascontiguousarray(half).view("<u8") for half in np.hsplit(pairs, 2))
        low = np.uint64(0x0F0F0F0F0F0F0F0F)
        blocks[:, 0] = scales
        blocks[:, 1::2] = (early & low | (late & low) << np.uint64(4)).view(np.uint8)
        blocks[:, 2::2] = (early >> np.uint64(4) & low | late & ~low).view(np.uint8)


def join_mxfp4(weights: Weights) -> Weights:
    """The same weights, with each such pair as one tensor called NAME."""
    joined, parts = [], set()
    for blocks in weights.values():
        name = blocks.name.removesuffix("_blocks")
        if name == blocks.name or not (scales := weights.get(f"{name}_scales")):
            continue
        fits = blocks.shape == (*scales.shape, _BLOCK // 2) and scales.shape
        if not fits or {blocks.dtype, scales.dtype} != {"u8"}:
            raise damaged(blocks.path, f"holds {blocks.name!r:.80} with scales that do not fit it")
        shape = *scales.shape[:-1], scales.shape[-1] * _BLOCK
        joined.append(_Joined(name, "mxfp4", shape, blocks.path, blocks.offset, scales=scales))
        parts |= {blocks.name, scales.name}
    return weights.without(parts, joined)
