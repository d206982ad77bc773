"""Fit a small model to the target's distributions, and save it as a Hugging Face folder."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from forerun.backends.interface import Model
from forerun.backends.prefill import prefill_logits
from forerun.backends.select import QUANTIZED, choose_backend, load_model
from forerun.backends.torch.loading import explained
from forerun.checkpoint.filenames import SMALL_FILES
from forerun.checkpoint.interface import fingerprint
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.siblings import sibling
from forerun.drafters.trees import one_chain
from forerun.errors import ForerunError
from forerun.runtime import Runtime
from forerun.sampling.guess import Guess
from forerun.settings import Settings
from forerun.training.evaluation import Drafts, Replayer
from forerun.training.recipe import DistillRecipe
from forerun.training.replies import Example

BATCH_TOKENS = 768
_RECOMPUTE_ABOVE = 2048  # tokens in a batch, past which activations are recomputed, not kept
# Copied as they are. transformers would respell them in ways that older readers misread.
_COPIED = (*SMALL_FILES, "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt")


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


class Student(torch.nn.Module):
    def __init__(self, model: Any, loss: Callable[[Tensor, Tensor], Tensor], context: int) -> None:
        super().__init__()
        self.model = model
        self._loss = loss
        self._context = context
        # Most tokens never occur in a few hundred replies, so their rows could only drift.
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
        if model.supports_gradient_checkpointing:  # takes effect in training mode only
            enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    def forward(self, examples: Sequence[Example], step: int) -> Tensor:
        vocab_size = self.model.get_input_embeddings().num_embeddings
        inputs = [_inputs(example, vocab_size, self._context) for example in examples]
        # Padded on the right, where a causal model never looks, so there is no attention mask.
        tokens = torch.zeros(len(inputs), max(map(len, inputs)), dtype=torch.long)
        scored = torch.zeros_like(tokens, dtype=torch.bool)
        for row, (example, ids) in enumerate(zip(examples, inputs, strict=True)):
            tokens[row, : len(ids)] = torch.tensor(ids)
            scored[row, len(example.prompt) - 1 : len(ids)] = True
        kept = list(zip(examples, scored.sum(1).tolist(), strict=True))
        top_ids = torch.tensor(np.concatenate([example.top_ids[:n] for example, n in kept]))
        top_probs = torch.tensor(np.concatenate([example.top_probs[:n] for example, n in kept]))

        device = self.model.device
        self.model.train(tokens.numel() > _RECOMPUTE_ABOVE)
        # The output layer sees only the replies' rows, and the model still scales or caps them.
        with self.model.get_output_embeddings().register_forward_pre_hook(
            lambda _, args: args[0][scored.to(device)][None]
        ):
            logits = self.model(input_ids=tokens.to(device), use_cache=False).logits[0]
        return self._loss(*coarsen(logits, top_ids.long().to(device), top_probs.to(device))).mean()


class Distillation:
    def __init__(self, recipe: DistillRecipe, target: str) -> None:
        self._loss = recipe.loss
        name = _small_sibling(target) if recipe.draft == "auto" else recipe.draft
        self._source = source = open_checkpoint(name)
        if source.is_gguf:
            raise ForerunError(
                f"{source.name} is a GGUF file, which can be the target but cannot be trained; "
                "give --draft the safetensors model that it was made from"
            )
        config = source.config
        if "model_type" not in config or "quantization_config" in config:
            raise ForerunError(f"{name} is not an unquantised language model; give --draft one")
        self._context = config.get("max_position_embeddings") or config.get("n_positions") or 2**30

    def start(self, runtime: Runtime) -> Student:
        source, loss, dtype = self._source, self._loss, runtime.settings.draft_dtype
        # How the report will run the draft. A mistake there should not wait until the end.
        device = None if dtype in QUANTIZED else runtime.settings.device
        self._settings = Settings(device=device, threads=runtime.settings.threads)
        choose_backend(source, self._settings, dtype)
        runtime.codec.check_draft(source.codec())
        source.weights()  # fetches the files, and names a missing or damaged one
        self.identity = {"method": "distill", "draft": fingerprint(source), "loss": loss}
        self._copied = [source.fetch(name) for name in _COPIED if source.has(name)]
        with explained(f"give --draft another model, since transformers cannot load {source.name}"):
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                source.folder, dtype="auto", use_safetensors=True, trust_remote_code=False
            )
        self._dtype = model.dtype
        return Student(model.float(), LOSSES[loss], self._context)

    def batch_size(self, num_prompt: int, num_reply: int) -> float:
        return (num_prompt + num_reply) / BATCH_TOKENS if num_prompt <= self._context else 0

    def save(self, module: Student, folder: Path) -> None:
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        module.model.to("cpu", self._dtype).save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        for path in self._copied:
            shutil.copyfile(path, folder / path.name)

    def replayers(self, runtime: Runtime, folder: Path, gamma: int) -> Iterator[Replayer]:
        for checkpoint in self._source, open_checkpoint(folder):
            model = load_model(checkpoint, self._settings, runtime.settings.draft_dtype)
            yield partial(chain_drafts, model, gamma=gamma)


def chain_drafts(model: Model, examples: Sequence[Example], gamma: int) -> Drafts:
    """A model's greedy chains. Up to its first miss, a chain is what it picks along the reply."""
    picks = [_picks(model, example) for example in examples]

    def draft(index: int, place: int) -> Sequence[Guess]:
        tokens = picks[index][place + 1 : place + 1 + gamma]
        return one_chain([(token, 1.0) for token in tokens])[()]

    return lambda places: [draft(*place) for place in places]


def _picks(model: Model, example: Example) -> list[int]:
    """The model's choice at each place in the reply, as far as its context reaches."""
    ids = _inputs(example, model.info.vocab_size, model.info.context)
    chunks = prefill_logits(model, model.new_cache(), ids, first=len(example.prompt) - 1)
    return [token for logits in chunks for token in logits.argmax(-1).tolist()]


def _inputs(example: Example, vocab_size: int, context: int) -> list[int]:
    ids = np.concatenate([example.prompt, example.reply[:-1]])[:context]
    return [token if token < vocab_size else 0 for token in ids.tolist()]


def _small_sibling(model: str) -> str:
    target = open_checkpoint(model)
    name = sibling(target.config, target.codec().token_id, model)
    if name is None:
        raise ForerunError(
            f"no small sibling of {model} is known; give --draft a small model with the same "
            "tokenizer, or use `forerun train medusa`"
        )
    return name
