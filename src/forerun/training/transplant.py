"""Giving a draft model the target's tokenizer, with embeddings that are built from its own.

Most of the target's common tokens are one token for the draft too, and keep their row. Any other
starts from the rows of its pieces. It then gets a correction that all such tokens learn together,
so that even one that never occurs in training gains.
"""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from forerun.errors import ForerunError
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.spelling import Speller


def pieces(target: Codec, vocab_size: int, draft: Codec, draft_size: int) -> list[tuple[int, ...]]:
    """The draft's tokens for each of the target's. What it cannot spell becomes its token 0."""
    speller = Speller(draft, lambda token: token < draft_size and draft.is_text(token))

    def spell(token: int) -> tuple[int, ...]:
        same = None if target.is_text(token) else draft.token_id(target.token_text(token))
        if token == target.eos_id and same is None:
            same = draft.eos_id
        if same is not None and same < draft_size:
            return (same,)
        # As before a word, where line breaks usually stand. A lone space would join that word.
        data = target.token_bytes(token)
        return next(
            (ids for ids in speller.readings(data) if speller.join(ids) == data and ids), (0,)
        )

    return list(map(spell, range(vocab_size)))


def save_tokenizer(codec: Codec, folder: Path) -> None:
    """As transformers reads it, though it may have come from a GGUF file."""
    codec.tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **codec.named_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n")
    if codec.template_source:
        (folder / "chat_template.jinja").write_text(codec.template_source, encoding="utf-8")


class Transplant(torch.nn.Module):
    """Replaces the model's two tables, and learns what to add to their new rows."""

    rates: ClassVar = {"weight": 3, "bias": 3}
    is_new: Tensor
    centre: Tensor

    def __init__(self, model: Any, spellings: list[tuple[int, ...]], target_width: int) -> None:
        super().__init__()
        inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
        sizes = [m.num_embeddings for m in model.modules() if isinstance(m, torch.nn.Embedding)]
        if outputs.bias is not None or sizes.count(inputs.num_embeddings) > 1:
            raise ForerunError(
                f"a {model.config.model_type} model cannot be given another tokenizer; give "
                "--draft one that has the target's, or a Llama"
            )
        flat = torch.tensor([token for spelling in spellings for token in spelling])
        bounds = torch.tensor(list(accumulate(map(len, spellings), initial=0)))
        self.register_buffer("is_new", bounds.diff() > 1)

        def table(old: Tensor, main: Tensor) -> torch.nn.Parameter:
            rows = (functional.embedding_bag(flat, old, bounds[:-1]) + old[main]) / 2
            return torch.nn.Parameter(rows, requires_grad=False)

        # What follows a token depends most on its last piece, and what leads to it on its first.
        inputs.weight, outputs.weight = (
            table(inputs.weight.detach(), flat[bounds[1:] - 1]),
            table(outputs.weight.detach(), flat[bounds[:-1]]),
        )
        inputs.num_embeddings = outputs.out_features = model.config.vocab_size = len(spellings)
        inputs.padding_idx = None
        model.config.tie_word_embeddings = False
        self._tables = inputs, outputs
        width = inputs.embedding_dim
        self.weight = torch.nn.Parameter(torch.zeros(2, width, 2 * width + target_width))
        self.bias = torch.nn.Parameter(torch.zeros(2, width))
        self.register_buffer("centre", torch.cat([t.weight.mean(0) for t in self._tables]))
        self._spread = float((inputs.weight - inputs.weight.mean(0)).std())

    def correction(self, table: int, tokens: Tensor, target_rows: Tensor) -> Tensor:
        """For table 0, the input's, or 1. `target_rows` is the target's output layer."""
        is_new = self.is_new[tokens]
        new = tokens[is_new]
        own = torch.cat([each.weight[new] for each in self._tables], -1) - self.centre
        theirs = functional.rms_norm(target_rows[new].float(), target_rows.shape[1:]) * self._spread
        change = functional.linear(
            torch.cat([own, theirs], -1), self.weight[table], self.bias[table]
        )
        return own.new_zeros(len(tokens), change.shape[1]).index_put((is_new,), change.float())

    @torch.no_grad()
    def merge(self, target_rows: Tensor) -> None:
        for tokens in torch.split(self.is_new.nonzero()[:, 0], 4096):
            changes = [self.correction(table, tokens, target_rows) for table in (0, 1)]
            for table, change in zip(self._tables, changes, strict=True):
                table.weight[tokens] += change
