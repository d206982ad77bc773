"""An output layer in training: reading the target's, and scoring only a sample of its tokens."""

import math

import numpy as np
import torch
from torch import Tensor

from forerun.arrays import Floats
from forerun.backends.interface import Model

_NUM_SAMPLED = 1024  # other tokens, which stand in for the rest of the vocabulary


def read_output_layer(target: Model) -> tuple[Floats, Floats]:
    """Its (vocab_size, hidden_size) matrix and its bias, whatever the back end and dtype."""
    size = target.info.hidden_size
    bias = target.project(np.zeros((1, size), np.float32))[0].copy()
    weight = np.empty((len(bias), size), np.float32)
    for start in range(0, size, 128):
        units = np.eye(min(128, size - start), size, start, np.float32)
        weight[:, start : start + 128] = (target.project(units) - bias).T
    return weight, bias


def sample_vocabulary(likely: Tensor, vocab_size: int, step: int) -> tuple[Tensor, Tensor]:
    """Token ids, and offsets to their logits that make the softmax's sum unbiased.

    The whole layer would be most of a step's cost. So a step scores the `likely` tokens, which
    come first, and a uniform sample of the others.
    """
    is_other = torch.ones(vocab_size, dtype=torch.bool).index_fill_(0, likely, False)
    shuffled = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(step))
    others = shuffled[is_other[shuffled]]
    sample = others[:_NUM_SAMPLED]
    offsets = torch.zeros(len(likely) + len(sample))
    offsets[len(likely) :] = math.log(max(1, len(others) / _NUM_SAMPLED))
    return torch.cat([likely, sample]), offsets
