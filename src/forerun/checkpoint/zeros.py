"""Finding a download that broke off in a file which had been given its full size beforehand."""

import re
from collections.abc import Iterable
from itertools import groupby, takewhile

import numpy as np

from forerun.checkpoint.weights import BLOCKS, Tensor
from forerun.textfile import damaged

_SAMPLE_BYTES = 256  # no trained weights have so many zero bytes in a row
_GGUF_NORM = re.compile(r"(output|blk\.\d+\.attn)_norm\.weight")
_TABLES = ("token_embd", "embed_tokens", "lm_head")
_MAX_PADDING_ROWS = 1024  # at the end of a table, for tokens that do not exist


def refuse_zeros(tensors: Iterable[Tensor]) -> None:
    """Small tensors and even some matrices may be zeros, so only these count:

    the last matrix of each file, and GGUF's norms, which unlike others are never offsets from 1.
    """
    backwards = sorted(tensors, key=lambda tensor: (tensor.path, -tensor.offset))
    for path, group in groupby(backwards, lambda tensor: tensor.path):
        own = [tensor for tensor in group if tensor.dtype in BLOCKS and tensor.shape]
        tail = takewhile(_ends_in_zeros, own)
        norms = (tensor for tensor in own if _GGUF_NORM.fullmatch(tensor.name))
        if any(map(_is_matrix, tail)) or any(map(_ends_in_zeros, norms)):
            raise damaged(path, "is damaged: it has zeros for weights, as a broken download does")


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) > 1 and "bias" not in tensor.name and tensor.nbytes >= _SAMPLE_BYTES


def _ends_in_zeros(tensor: Tensor) -> bool:
    ends = [tensor.nbytes]
    if tensor.name == "output.weight" or any(word in tensor.name for word in _TABLES):
        padding = min(tensor.shape[0] // 2, _MAX_PADDING_ROWS)
        ends.append(tensor.nbytes - padding * tensor.row_bytes)
    for end in ends:
        sample = np.empty(min(end, _SAMPLE_BYTES), np.uint8)
        tensor.read_bytes(end - len(sample), sample)
        if sample.any():
            return False
    return True
