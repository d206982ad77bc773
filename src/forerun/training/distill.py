"""Fit a small model to the target's distributions, and save it as a Hugging Face folder."""

import json
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from forerun.backends.interface import Model
from forerun.backends.prefill import prefill_logits
from forerun.backends.select import QUANTIZED, choose_backend, load_codec, load_model
from forerun.backends.torch.loading import explained
from forerun.checkpoint.filenames import CONFIG, SMALL_FILES
from forerun.checkpoint.interface import Checkpoint, fingerprint
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.siblings import MIN_SIZE_RATIO, parameters_read, sibling
from forerun.drafters.tapped.tuned import CONFIG_KEY, takes_hints
from forerun.drafters.trees import one_chain
from forerun.errors import ForerunError, log
from forerun.loading.drafters import GENERAL_DRAFT
from forerun.runtime import Runtime
from forerun.sampling.guess import Guess
from forerun.settings import Settings
from forerun.textfile import read_json_object
from forerun.training import adapters
from forerun.training.destination import SCRATCH
from forerun.training.evaluation import Drafts, Replayer
from forerun.training.hints import Hints
from forerun.training.output_layer import read_output_layer
from forerun.training.recipe import DistillRecipe
from forerun.training.replies import Example
from forerun.training.student import LOSSES, Student, inputs
from forerun.training.transplant import Transplant, pieces, save_tokenizer

BATCH_TOKENS = 768
_ADAPTER_BATCH_TOKENS = 1  # so one reply, since their steps cost nothing
# Copied as they are. transformers would respell them in ways that older readers misread.
_COPIED = (*SMALL_FILES, "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt")


class Distillation:
    def __init__(
        self, recipe: DistillRecipe, target: Settings, *, rank: int | None = None, hints: bool = False
    ) -> None:
        """With a `rank`, it trains adapters in place of the matrices."""
        self._loss, self._rank, self._has_hints = recipe.loss, rank, hints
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
        if 0 < parameters_read(self._target.config) < MIN_SIZE_RATIO * parameters_read(config):
            log.warning(f"{name} is too near the size of {target.model} for drafting to gain much.")
        self._context = config.get("max_position_embeddings") or config.get("n_positions") or 2**30

    def start(self, runtime: Runtime) -> Student:
        source, loss, dtype = self._source, self._loss, runtime.settings.draft_dtype
        # How the report will run the draft. A mistake there should not wait until the end.
        device = None if dtype in QUANTIZED else runtime.settings.device
        self._settings = Settings(device=device, threads=runtime.settings.threads)
        choose_backend(source, self._settings, dtype)
        source.weights()  # fetches the files, and names a missing or damaged one
        self.identity = {"method": "distill", "draft": fingerprint(source), "loss": loss}
        self._copied = [source.fetch(name) for name in _COPIED if source.has(name)]
        with explained(f"give --draft another model, since transformers cannot load {source.name}"):
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                source.folder, dtype="auto", use_safetensors=True, trust_remote_code=False
            )
        self._dtype, info, own = model.dtype, runtime.target.info, source.codec()
        model.float()
        embeddings, transplant, hints, rows = model.get_input_embeddings(), None, None, None
        # Hints are added to the logits, so they need exactly the target's number of tokens.
        is_padded = self._has_hints and embeddings.num_embeddings != info.vocab_size
        self._codec = runtime.codec
        self._transplants = is_padded or runtime.codec.first_difference(own) is not None
        if self._transplants:
            spellings = pieces(runtime.codec, info.vocab_size, own, embeddings.num_embeddings)
            transplant = Transplant(model, spellings, info.hidden_size)
        if self._has_hints:
            hints = Hints(embeddings.embedding_dim, info.hidden_size, info.vocab_size)
        if transplant or hints:
            rows = torch.from_numpy(read_output_layer(runtime.target)[0]).bfloat16()
        if self._rank:
            adapters.adapt(model, self._rank)
        return Student(model, LOSSES[loss], self._context, transplant, hints, rows)

    def batch_size(self, num_prompt: int, num_reply: int) -> float:
        size = BATCH_TOKENS if self._rank is None else _ADAPTER_BATCH_TOKENS
        return (num_prompt + num_reply) / size if num_prompt <= self._context else 0

    def save(self, module: Student, folder: Path) -> None:
        model = module.cpu().model
        adapters.merge(model)
        if module.transplant:
            module.transplant.merge(module.target_rows)
            model.config.pad_token_id = None
            model.config.bos_token_id = self._codec.bos_id
            model.config.eos_token_id = sorted(self._target.eos_ids) or None
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        model.to(self._dtype).save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        if module.transplant:
            save_tokenizer(self._codec, folder)
        else:
            for path in self._copied:
                shutil.copyfile(path, folder / path.name)
        config = read_json_object(folder / CONFIG)
        if takes_hints(self._source):  # whose hints were for the draft as it was
            del config[CONFIG_KEY]
        if module.hints:
            config[CONFIG_KEY] = module.hints.save(folder)
        if config != read_json_object(folder / CONFIG):
            (folder / CONFIG).write_text(json.dumps(config, indent=1) + "\n")

    def replayers(self, runtime: Runtime, folder: Path, gamma: int) -> Iterator[Replayer]:
        def replayer(checkpoint: Checkpoint) -> Replayer:
            model = load_model(checkpoint, self._settings, runtime.settings.draft_dtype)
            return partial(chain_drafts, model, gamma=gamma)

        if self._transplants:
            with TemporaryDirectory(dir=folder / SCRATCH) as untrained:
                self.save(self.start(runtime), Path(untrained))
                yield replayer(open_checkpoint(untrained))
        else:
            yield replayer(self._source)
        yield replayer(open_checkpoint(folder))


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
