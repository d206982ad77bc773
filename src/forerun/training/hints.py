"""Fitting the two terms by which a draft reads the target, as in drafters/tapped/hinted.py."""

from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from forerun.checkpoint.filenames import HINTS_FILE
from forerun.drafters.tapped.hinted import FORMAT_VERSION, SCALE_TOKENS
from forerun.drafters.tapped.shortlist import common_size

DEPTHS = 2  # a third gained a tenth as much as the first


class Hints(torch.nn.Module):
    rates: ClassVar = {"state_weights": 1, "state_biases": 10, "logit_weights": 200}

    def __init__(self, width: int, target_width: int, vocab_size: int) -> None:
        super().__init__()
        self.state_weights = torch.nn.Parameter(torch.zeros(DEPTHS, width, target_width))
        self.state_biases = torch.nn.Parameter(torch.zeros(DEPTHS, width))
        self.logit_weights = torch.nn.Parameter(torch.zeros(DEPTHS))
        # These get no gradient. They are parameters so that a checkpoint holds them.
        self.centre = torch.nn.Parameter(torch.zeros(target_width))
        self.spread = torch.nn.Parameter(torch.zeros(target_width))
        self.mass = torch.nn.Parameter(torch.zeros(vocab_size))  # the target's, over all rows

    def forward(self, hidden: Tensor, target_rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to the draft's states, and to its logits for `ids`, which start with 0, 1...

        Row i of `hidden` chose token i of the reply. Both results are (DEPTHS + 1, rows + 1, ...),
        where row i is about the choice of token i, and the last depth gets nothing.
        """
        states = functional.rms_norm(hidden, hidden.shape[1:])
        if len(states) > 1 and not self.spread.any():
            self.centre.data.copy_(states.mean(0))
            self.spread.data.copy_(states.std(0) + states.std(0).mean() / 4)
        standard = (states - self.centre.data) / self._spread
        projected = standard @ self.state_weights.mT + self.state_biases[:, None]
        logits = (states @ target_rows[ids].float().T).float()
        logits = logits / logits[:, :SCALE_TOKENS].std(-1, correction=0, keepdim=True)
        return _delayed(projected), _delayed(self.logit_weights[:, None, None] * logits)

    def count(self, top_ids: Tensor, top_probs: Tensor) -> None:
        self.mass.data.index_add_(0, top_ids.flatten(), top_probs.flatten())

    def save(self, folder: Path) -> dict[str, int]:
        """Returns their entry in config.json."""
        weights = self.state_weights.data / self._spread
        # Among tokens that never came up, a low id is the likelier.
        ranked = self.mass.data.argsort(descending=True, stable=True)
        tensors = {
            "state_weights": weights,
            "state_biases": self.state_biases.data - weights @ self.centre.data,
            "logit_weights": self.logit_weights.data,
            "usual_tokens": ranked[: common_size(len(ranked))].sort().values.int(),
        }
        save_file(tensors, folder / HINTS_FILE)
        return {
            "format_version": FORMAT_VERSION,
            "target_hidden_size": len(self.centre),
            "depths": DEPTHS,
            "usual_tokens": len(tensors["usual_tokens"]),
        }

    @property
    def _spread(self) -> Tensor:
        return self.spread.data.where(self.spread.data > 0, 1)


def _delayed(terms: Tensor) -> Tensor:
    """At depth d, the newest that is known of the target is d + 1 tokens old."""
    rows = terms.shape[1] + 1
    shifted = [functional.pad(own, (0, 0, d + 1, 0))[:rows] for d, own in enumerate(terms)]
    return torch.stack([*shifted, torch.zeros_like(shifted[0])])
