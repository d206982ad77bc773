"""Fit a small model to the target's distributions, and save it as a Hugging Face folder."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from forerun.backends.interface import Model
from forerun.backends.prefill import prefill_logits
from forerun.backends.select import QUANTIZED, choose_backend, load_codec, load_model
from forerun.backends.torch.loading import explained
from forerun.checkpoint.filenames import HINTS_FILE, SMALL_FILES
from forerun.checkpoint.interface import Checkpoint, fingerprint
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.foreign.drafter import ForeignDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.siblings import sibling
from forerun.drafters.tapped.hinted import CONFIG_KEY
from forerun.drafters.trees import one_chain
from forerun.errors import ForerunError
from forerun.loading.drafters import GENERAL_DRAFT
from forerun.runtime import Runtime
from forerun.sampling.guess import Guess
from forerun.settings import Settings
from forerun.training import adapters
from forerun.training.evaluation import Drafts, Replayer, asked_drafts
from forerun.training.hints import Hints
from forerun.training.output_layer import read_output_layer
from forerun.training.recipe import DistillRecipe
from forerun.training.replies import Example
from forerun.training.student import LOSSES, Student, inputs
from forerun.training.transplant import Transplant, pieces, save_tokenizer

BATCH_TOKENS = 768  # for whole matrices. Adapters take a step for each reply
# Copied as they are. transformers would respell them in ways that older readers misread.
_COPIED = (*SMALL_FILES, "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt")


class Distillation:
    """A draft with another tokenizer gets the target's. It then has adapters, and takes hints."""

    def __init__(self, recipe: DistillRecipe, target: Settings) -> None:
        self._loss = recipe.loss
        self._target = open_checkpoint(target.model)
        name = _default_draft(self._target, target) if recipe.draft == "auto" else recipe.draft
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
        source.weights()  # fetches the files, and names a missing or damaged one
        self.identity = {"method": "distill", "draft": fingerprint(source), "loss": loss}
        self._copied = [source.fetch(name) for name in (*_COPIED, HINTS_FILE) if source.has(name)]
        with explained(f"give --draft another model, since transformers cannot load {source.name}"):
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                source.folder, dtype="auto", use_safetensors=True, trust_remote_code=False
            )
        self._dtype, info, own = model.dtype, runtime.target.info, source.codec()
        self._codec = runtime.codec
        self._is_foreign = runtime.codec.first_difference(own) is not None
        model.float()
        if not self._is_foreign:
            return Student(model, LOSSES[loss], self._context)
        size, width = model.get_input_embeddings().weight.shape
        spellings = pieces(runtime.codec, info.vocab_size, own, size)
        transplant = Transplant(model, spellings, info.hidden_size)
        adapters.adapt(model)
        hints = Hints(width, info.hidden_size, info.vocab_size)
        rows = torch.from_numpy(read_output_layer(runtime.target)[0]).bfloat16()
        return Student(model, LOSSES[loss], self._context, transplant, hints, rows)

    def batch_size(self, num_prompt: int, num_reply: int) -> float:
        size = 1 if self._is_foreign else (num_prompt + num_reply) / BATCH_TOKENS
        return size if num_prompt <= self._context else 0

    def save(self, module: Student, folder: Path) -> None:
        model = module.cpu().model
        if module.transplant and module.hints:
            adapters.merge(model)
            module.transplant.merge(module.target_rows)
            model.config.pad_token_id, model.config.bos_token_id = None, self._codec.bos_id
            model.config.eos_token_id = sorted(self._target.eos_ids) or None
            setattr(model.config, CONFIG_KEY, module.hints.save(folder))
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        model.to(self._dtype).save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        if self._is_foreign:
            save_tokenizer(self._codec, folder)
        else:
            for path in self._copied:
                shutil.copyfile(path, folder / path.name)

    def replayers(self, runtime: Runtime, folder: Path, gamma: int) -> Iterator[Replayer]:
        target, dtype = runtime.target, runtime.settings.draft_dtype
        if self._is_foreign:
            (trained,) = runtime.drafters
            assert isinstance(trained, ModelDrafter)
            model = load_model(self._source, self._settings, trained.model.info.dtype)
            own = self._source.codec()
            for drafter in ForeignDrafter(model, own, self._codec, target.info.vocab_size), trained:
                yield partial(asked_drafts, drafter, target, gamma=gamma)
            return
        for checkpoint in self._source, open_checkpoint(folder):
            yield partial(chain_drafts, load_model(checkpoint, self._settings, dtype), gamma=gamma)


def chain_drafts(model: Model, examples: Sequence[Example], gamma: int) -> Drafts:
    """A model's greedy chains. Up to its first miss, a chain is what it picks along the reply."""
    picks = [_picks(model, example) for example in examples]

    def draft(index: int, place: int) -> Sequence[Guess]:
        tokens = picks[index][place + 1 : place + 1 + gamma]
        return one_chain([(token, 1.0) for token in tokens])[()]

    return lambda places: [draft(*place) for place in places]


def _picks(model: Model, example: Example) -> list[int]:
    """The model's choice at each place in the reply, as far as its context reaches."""
    ids = inputs(example, model.info.vocab_size, model.info.context)
    chunks = prefill_logits(model, model.new_cache(), ids, first=len(example.prompt) - 1)
    return [token for logits in chunks for token in logits.argmax(-1).tolist()]


def _default_draft(target: Checkpoint, settings: Settings) -> str:
    codec = load_codec(target, settings.trust_remote_code)
    return sibling(target.config, codec.token_id, target.name) or GENERAL_DRAFT
