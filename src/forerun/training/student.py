"""A draft model in training, and its loss against the target's distributions."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.tapped.hinted import SCALE_TOKENS
from forerun.training import adapters
from forerun.training.hints import Hints
from forerun.training.output_layer import sample_vocabulary
from forerun.training.replies import Example
from forerun.training.transplant import Transplant

_RECOMPUTE_ABOVE = 2048  # tokens in an example, past which activations are recomputed, not kept
_PADDED_TO = 32  # tokens, since torch compiles its kernels anew for each length
# A system message that all prompts share would take much of the time, so most steps read only so
# many of its first and last tokens.
_FIRST_SHARED, _LAST_SHARED, _WHOLE_EVERY = 4, 12, 8


def kl_divergence(p: Tensor, log_q: Tensor) -> Tensor:
    return (torch.xlogy(p, p) - p * log_q).sum(-1)


def total_variation(p: Tensor, log_q: Tensor) -> Tensor:
    """One minus the chance that the rejection rule accepts."""
    return (p - log_q.exp()).abs().sum(-1) / 2


LOSSES = {"kl": kl_divergence, "tv": total_variation}


def coarsen(logits: Tensor, top_ids: Tensor, top_probs: Tensor) -> tuple[Tensor, Tensor]:
    """(p, log q), each (rows, k + 1): over the target's top k tokens, and all others as one."""
    known = top_ids < logits.shape[-1]  # the target's embeddings may be padded further
    log_q = logits.float().log_softmax(-1).gather(-1, top_ids * known).masked_fill(~known, -1e4)
    log_q_rest = (1 - log_q.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    p = top_probs * known
    p_rest = (1 - p.sum(-1, keepdim=True)).clamp(min=0)
    return torch.cat([p, p_rest], -1), torch.cat([log_q, log_q_rest], -1)


def inputs(example: Example, vocab_size: int, context: int) -> list[int]:
    """What a draft reads of an example."""
    ids = np.concatenate([example.prompt, example.reply[:-1]])[:context]
    return [token if token < vocab_size else 0 for token in ids.tolist()]


class Student(torch.nn.Module):
    target_rows: Tensor  # the target's output layer, which those two parts read

    def __init__(
        self,
        model: Any,
        loss: Callable[[Tensor, Tensor], Tensor],
        context: int,
        transplant: Transplant | None = None,
        hints: Hints | None = None,
        target_rows: Tensor | None = None,
    ) -> None:
        """The last three are for a model with adapters, that had another tokenizer."""
        super().__init__()
        self.model, self.transplant, self.hints = model, transplant, hints
        self.register_buffer("target_rows", target_rows)
        self.rate = adapters.RATE if transplant else 1
        self._loss = loss
        self._context = context
        # Most tokens never occur in a few hundred replies, so their rows could only drift.
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
        if model.supports_gradient_checkpointing:  # takes effect in training mode only
            enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    def forward(self, examples: Sequence[Example], step: int) -> Tensor:
        return torch.cat([self._losses(example, step) for example in examples]).mean()

    def _losses(self, example: Example, step: int) -> Tensor:
        """One for each token of the reply that the draft's context reaches."""
        model, device = self.model, self.model.device
        vocab_size = model.get_input_embeddings().num_embeddings
        tokens = inputs(example, vocab_size, self._context)
        count = len(tokens) - len(example.prompt) + 1
        if step % _WHOLE_EVERY:
            del tokens[_FIRST_SHARED : max(0, example.notes.get("shared", 0) - _LAST_SHARED)]
        top_ids = torch.tensor(example.top_ids[:count], dtype=torch.long)
        top_probs = torch.tensor(example.top_probs[:count], device=device)

        # The tokens that the draft may favour wrongly are scored too: common ones, and the text's.
        likely = torch.cat([torch.arange(SCALE_TOKENS), top_ids.flatten(), torch.tensor(tokens)])
        likely = torch.unique(likely[likely < vocab_size])
        ids, offsets = (each.to(device) for each in sample_vocabulary(likely, vocab_size, step))
        places = torch.searchsorted(likely, top_ids).where(top_ids < vocab_size, len(ids))

        for_states = for_logits = torch.zeros(1, 1, 1, device=device)
        if self.hints:
            hidden = torch.tensor(example.hidden[: count - 1], dtype=torch.float32, device=device)
            for_states, for_logits = self.hints(hidden, self.target_rows, ids)
            self.hints.count(top_ids.to(device), top_probs)
        logits = self._logits(tokens, count, ids, for_states) + for_logits + offsets
        losses = [self._loss(*coarsen(own, places.to(device), top_probs)) for own in logits]
        return torch.stack(losses).mean(0)

    def _logits(self, tokens: list[int], count: int, ids: Tensor, added: Tensor) -> Tensor:
        """Of `ids` after the last `count` tokens, for each of the `added` changes to the states."""
        model, transplant, end = self.model, self.transplant, len(tokens)
        embeddings, output = model.get_input_embeddings(), model.get_output_embeddings()
        # Padded on the right, where a causal model never looks, so there is no attention mask.
        padding = [0] * min(-end % _PADDED_TO, self._context - end)
        given, states = torch.tensor(tokens + padding, device=model.device), []

        def correct(_: Any, __: Any, rows: Tensor) -> Tensor:
            assert transplant
            scale = getattr(embeddings, "embed_scale", 1)
            return rows + scale * transplant.correction(0, given, self.target_rows)

        def take_states(_: Any, arguments: tuple[Tensor]) -> Tensor:
            states.append(arguments[0][:, end - count : end])
            return arguments[0][:, :0]

        def score(*_: Any) -> Tensor:
            rows = output.weight[ids]
            if transplant:
                rows = rows + transplant.correction(1, ids, self.target_rows)
            bias = None if output.bias is None else output.bias[ids]
            return functional.linear(states.pop() + added, rows, bias)

        model.train(end > _RECOMPUTE_ABOVE)
        with ExitStack() as hooks:  # so that the model still scales or caps the logits
            hooks.enter_context(output.register_forward_pre_hook(take_states))
            hooks.enter_context(output.register_forward_hook(score))
            if transplant:
                hooks.enter_context(embeddings.register_forward_hook(correct))
            logits: Tensor = model(input_ids=given[None], use_cache=False).logits
        return logits.float()
