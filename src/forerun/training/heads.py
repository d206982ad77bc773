"""Fit Medusa heads (Cai et al. 2024) to the frozen target's stored hidden states."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from forerun.arrays import Floats
from forerun.backends.native.machine import default_threads
from forerun.checkpoint.filenames import HEADS_FILE
from forerun.drafters.interface import Context
from forerun.drafters.tapped.medusa import (
    Head,
    Medusa,
    describe_target,
    guess_tree,
    shortlist_dtype,
)
from forerun.runtime import Runtime
from forerun.sampling.guess import Guess
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler
from forerun.training.evaluation import Drafts, Replayer
from forerun.training.output_layer import read_output_layer, sample_vocabulary
from forerun.training.replies import Example

BATCH_TOKENS = 512
_DECAY = 0.8  # of the loss's weight from each head to the next, as in the paper
_NUM_LIKELY = 8  # tokens of each row that are always scored


class Heads(torch.nn.Module):
    """Heads of one block each, sharing the target's output layer."""

    output: Tensor
    output_bias: Tensor

    def __init__(self, num_heads: int, output: Floats, output_bias: Floats) -> None:
        super().__init__()
        size = output.shape[1]
        # At zero, each head repeats the target's own distribution.
        self.weight = torch.nn.Parameter(torch.zeros(num_heads, size, size))
        self.bias = torch.nn.Parameter(torch.zeros(num_heads, size))
        self.register_buffer("output", torch.from_numpy(output))
        self.register_buffer("output_bias", torch.from_numpy(output_bias))

    def forward(self, examples: Sequence[Example], step: int) -> Tensor:
        device = self.weight.device

        def joined(arrays: Sequence[Any]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(device)

        tops = [example.top_ids[:, :_NUM_LIKELY] for example in examples]
        likely = torch.from_numpy(np.unique(np.concatenate(tops))).to(device, torch.long)
        ids, offsets = sample_vocabulary(likely.cpu(), len(self.output), step)
        ids, offsets = ids.to(device), offsets.to(device)
        output, offsets = self.output[ids], offsets + self.output_bias[ids]

        loss = torch.zeros((), device=device)
        for head, (weight, bias) in enumerate(zip(self.weight, self.bias, strict=True)):
            later = slice(head + 1, None), slice(_NUM_LIKELY)
            top_ids = joined([example.top_ids[later] for example in examples]).long()
            p = joined([example.top_probs[later] for example in examples])
            x = joined([e.hidden[: max(0, len(e.hidden) - head)] for e in examples]).float()
            x = x + functional.silu(functional.linear(x, weight, bias))  # (rows, hidden_size)
            log_q = (functional.linear(x, output).float() + offsets).log_softmax(-1)
            log_q = log_q.gather(-1, torch.searchsorted(likely, top_ids))  # (rows, _NUM_LIKELY)
            cross_entropy = -(p / p.sum(-1, keepdim=True) * log_q).sum() / max(1, len(x))
            loss = loss + _DECAY**head * cross_entropy
        return loss


class HeadTraining:
    def __init__(self, num_heads: int) -> None:
        self._num_heads = num_heads
        self.identity: dict[str, Any] = {"method": "medusa", "heads": num_heads}

    def start(self, runtime: Runtime) -> Heads:
        self._config = {
            "medusa_num_heads": self._num_heads,
            "medusa_num_layers": 1,
            "version": "2",
            **describe_target(runtime.target),
        }
        return Heads(self._num_heads, *read_output_layer(runtime.target))

    def batch_size(self, num_prompt: int, num_reply: int) -> float:
        return (num_reply - 1) / BATCH_TOKENS

    def save(self, module: Heads, folder: Path) -> None:
        tensors = {
            f"{head}.0.linear.{name}": values.detach().to("cpu", torch.bfloat16)
            for name, parameter in (("weight", module.weight), ("bias", module.bias))
            for head, values in enumerate(parameter)
        }
        save_file(tensors, folder / HEADS_FILE, {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self._config, indent=1) + "\n")

    def replayers(self, runtime: Runtime, folder: Path, gamma: int) -> Iterator[Replayer]:
        target, threads = runtime.target, runtime.settings.threads or default_threads()
        width = gamma if target.info.trees else 1
        dtype = shortlist_dtype("auto", target)
        untrained = Medusa([Head()] * self._num_heads, target, threads, dtype)
        for medusa in untrained, *runtime.drafters:
            assert isinstance(medusa, Medusa)
            yield partial(tree_drafts, medusa, width=width, gamma=gamma)


def tree_drafts(medusa: Medusa, examples: Sequence[Example], width: int, gamma: int) -> Drafts:
    """The heads' best `gamma` guesses, from the stored hidden states."""
    prompts = (example.prompt.tolist() for example in examples)
    states = [
        medusa.open(Context(ids, len(ids), Sampler(SamplingParams(), ids))) for ids in prompts
    ]

    def drafts(places: Sequence[tuple[int, int]]) -> list[Sequence[Guess]]:
        for index, place in places:
            example, context = examples[index], states[index].context
            context.tokens[context.num_prompt :] = example.reply[: place + 1].tolist()
            states[index].receive(example.hidden[place : place + 1].astype(np.float32))
        scores = medusa.scores([states[index] for index, _ in places], gamma)
        return [guess_tree(own, width, gamma) for own in scores]

    return drafts
