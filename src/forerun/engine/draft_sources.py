"""From the values of `--draft` to drafters."""

import filecmp
import logging
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from forerun.backends import select
from forerun.backends.interface import Model
from forerun.backends.native import loading as native
from forerun.backends.native.model import NativeModel
from forerun.checkpoint.architecture import Architecture, is_native
from forerun.checkpoint.families import sibling
from forerun.checkpoint.source import Checkpoint
from forerun.drafters.interface import Proposer
from forerun.drafters.lookup import HISTORY_TOKENS, LookupDrafter
from forerun.drafters.medusa import HEADS_FILE, load_medusa
from forerun.drafters.model import ModelDrafter
from forerun.drafters.plugin import PluginDrafter, make_plugin
from forerun.engine.settings import Settings
from forerun.errors import ForerunError
from forerun.text.codec import Codec

_log = logging.getLogger("forerun")
_KEYWORDS = "auto, none, lookup, quantized, skip[:LAYERS] and py:module:factory"
_CACHED_PARAMETERS = 4e6  # a draft this small is read from the processor's cache in any dtype
_Q4_FROM = 0.06  # q4 guesses worse than q8, and wins once q8 is this share of the target's bytes


@dataclass(frozen=True)
class Target:
    model: Model
    codec: Codec
    config: dict[str, Any]
    checkpoint: Checkpoint | None  # None for a model that the caller holds


def load_codec(checkpoint: Checkpoint, backend: str, trust_remote_code: bool) -> Codec:
    if backend == "native" or checkpoint.has("tokenizer.json"):
        return Codec.from_folder(checkpoint.folder, checkpoint.name)
    from forerun.backends.torch.loading import load_tokenizer

    return Codec.from_transformers(load_tokenizer(checkpoint, trust_remote_code), checkpoint.name)


def load_drafters(settings: Settings, target: Target, threads: int) -> list[Proposer]:
    specs = [spec for spec in settings.draft if not (isinstance(spec, str) and spec == "none")]
    if specs and len(specs) < len(settings.draft):
        raise ForerunError("The draft 'none' cannot be combined with others. Leave it out.")
    if specs and not target.model.info.rollback:
        _log.warning(f"{target.model.info.name} cannot be rolled back, so it will decode plainly.")
        return []
    loader, drafters = _Loader(settings, target, threads), []
    for i, spec in enumerate(specs):
        if not any(isinstance(spec, str) and spec == earlier for earlier in specs[:i]):
            drafters += loader.load(spec)
    drafters = list(dict.fromkeys(drafters))
    seen: Counter[str] = Counter()
    for drafter in drafters:  # the policy and --show-drafts tell them apart by name
        seen[name := drafter.name] += 1
        drafter.name = name if seen[name] == 1 else f"{name}{seen[name]}"
    return drafters


class _Loader:
    def __init__(self, settings: Settings, target: Target, threads: int) -> None:
        self._settings = settings
        self._target = target
        self._threads = threads
        self._vocab_size = target.model.info.vocab_size
        self._lookup = LookupDrafter(HISTORY_TOKENS if settings.share_replies else 0)

    def load(self, spec: Any) -> list[Proposer]:
        if isinstance(spec, os.PathLike):
            return [self._from_files(Checkpoint.open(spec))]
        if not isinstance(spec, str):
            return [PluginDrafter(spec, self._vocab_size)]
        if spec == "auto":
            return [*self._sibling(), self._lookup]
        if spec == "lookup":
            return [self._lookup]
        if spec == "quantized":
            return [self._quantized()]
        if spec == "skip" or spec.startswith("skip:"):
            model = self._target.model
            layers = skipped_layers(spec, model.info.num_layers)
            return [self._self_drafter("skip", model.without_layers(layers))]
        if spec.startswith("py:"):
            return [PluginDrafter(make_plugin(spec), self._vocab_size)]
        try:
            checkpoint = Checkpoint.open(spec)
        except ForerunError as error:
            if "/" in spec or os.path.exists(spec):
                raise
            raise ForerunError(f"{error} The keywords of --draft are {_KEYWORDS}.") from error
        return [self._from_files(checkpoint)]

    def _sibling(self) -> list[Proposer]:
        target = self._target
        name = sibling(target.config, target.codec.token_id, target.model.info.name)
        try:
            return [self._from_files(Checkpoint.open(name))] if name else []
        except ForerunError as error:
            _log.warning(f"Going on without the draft {name}: {error}")
            return []

    def _from_files(self, checkpoint: Checkpoint) -> Proposer:
        settings, target = self._settings, self._target
        if checkpoint.has(HEADS_FILE) or "medusa_num_heads" in checkpoint.config:
            return load_medusa(checkpoint, target.model, self._threads)
        # On a CPU the native kernels draft fastest, whatever runs the target.
        dtype = settings.draft_dtype
        on_host = target.model.info.free_device_bytes is None or dtype in select.QUANTIZED
        device = None if on_host else target.model.info.runs_on
        backend = select.choose_backend(checkpoint, dtype=dtype, backend="auto", device=device)
        if not (target.checkpoint and _same_tokenizer_file(target.checkpoint, checkpoint)):
            target.codec.check_draft(load_codec(checkpoint, backend, settings.trust_remote_code))
        if dtype == "auto" and backend == "native":
            dtype = self._fastest_dtype(checkpoint)
        model = select.load_model(
            checkpoint,
            dtype=dtype,
            backend=backend,
            device=device,
            threads=self._threads,
            trust_remote_code=settings.trust_remote_code,
        )
        if not model.info.rollback:
            raise ForerunError(
                f"{checkpoint.name} cannot be rolled back, so it cannot draft. Use --draft lookup."
            )
        return ModelDrafter("model", model, self._vocab_size)

    def _fastest_dtype(self, checkpoint: Checkpoint) -> str:
        parameters = Architecture.from_config(checkpoint.config, checkpoint.name).num_parameters
        if parameters < _CACHED_PARAMETERS:
            return "auto"
        return "q4" if parameters > _Q4_FROM * self._target.model.info.weight_bytes else "q8"

    def _quantized(self) -> Proposer:
        model, checkpoint = self._target.model, self._target.checkpoint
        if checkpoint is None or not is_native(checkpoint.config):
            raise ForerunError(
                "--draft quantized needs the files of a model that the native back end knows. "
                "Use --draft lookup, or a small model."
            )
        dtype = self._settings.draft_dtype
        copy = native.load_model(
            checkpoint,
            dtype="q4" if dtype == "auto" else dtype,
            threads=self._threads,
            cache_dtype=model.cache_dtype if isinstance(model, NativeModel) else None,
        )
        return self._self_drafter("quantized", copy)

    def _self_drafter(self, name: str, model: Model) -> Proposer:
        """On the target's own cache it has no prompt to read, and it guesses better."""
        borrows = isinstance(self._target.model, NativeModel)
        return ModelDrafter(name, model, self._vocab_size, borrows_cache=borrows)


def _same_tokenizer_file(a: Checkpoint, b: Checkpoint) -> bool:
    """It usually is, which spares parsing it a second time before the first token."""
    name = "tokenizer.json"
    return a.has(name) and b.has(name) and filecmp.cmp(a.fetch(name), b.fetch(name), shallow=False)


def skipped_layers(spec: str, num_layers: int) -> set[int]:
    """The layers, counted from 0, that `skip` or `skip:3,5,12-15` leaves out."""
    if spec == "skip":  # later layers change the state least, but the last ones matter again
        return set(range(num_layers // 3, num_layers - 2, 2)) or {num_layers - 1}
    layers: set[int] = set()
    for part in spec.removeprefix("skip:").split(","):
        span = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ForerunError(f"{spec!r:.60} names no layers. Write them as in skip:3,5,12-15.")
        layers.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return layers
