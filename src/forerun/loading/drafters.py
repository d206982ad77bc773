"""From the values of `--draft` to drafters."""

import filecmp
import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

from forerun.backends import select
from forerun.backends.interface import Model
from forerun.backends.native import loading as native
from forerun.backends.native.model import NativeModel
from forerun.checkpoint.filenames import HEADS_FILE
from forerun.checkpoint.folder import FolderCheckpoint
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.foreign.drafter import ForeignDrafter
from forerun.drafters.interface import Drafter
from forerun.drafters.lookup import HISTORY_TOKENS, LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.plugin import PluginDrafter, make_plugin
from forerun.drafters.recycle import RecycleDrafter
from forerun.drafters.self_draft import SelfDrafter
from forerun.drafters.siblings import assistant, sibling
from forerun.drafters.skip import least_changing_layers, named_layers
from forerun.drafters.tapped.dtype import CACHED_PARAMETERS
from forerun.drafters.tapped.medusa import load_medusa
from forerun.engine.budget import memory_left
from forerun.errors import ForerunError
from forerun.loading.published import Published, open_mtp, open_published
from forerun.loading.tapped import load_tapped
from forerun.loading.target import Target
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec

_log = logging.getLogger("forerun")
_KEYWORDS = "auto, none, lookup, recycle, mtp, quantized, skip[:LAYERS] and py:module:factory"
GENERAL_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for a target without a sibling
GENERAL_FROM_BYTES = 10**9  # against a smaller target, its step costs over a tenth of a pass
# SmolLM2-135M guesses right 72.8% of the time in q8, 72.2% in q5 and 67.9% in q4.
_Q5_FROM = 0.02  # q5 wins once q8 is this share of the target's bytes


def names_files(spec: str) -> bool:
    """Whether this value of `--draft` is a model's name, and so none of the keywords."""
    is_keyword = spec in ("auto", "none", "lookup", "recycle", "mtp", "quantized", "skip")
    return not is_keyword and not spec.startswith(("skip:", "py:"))


def load_codec(checkpoint: Checkpoint, trust_remote_code: bool) -> Codec:
    if (
        not isinstance(checkpoint, FolderCheckpoint)
        or checkpoint.has("tokenizer.json")
        or not select.has_torch()
    ):
        return checkpoint.codec()
    from forerun.backends.torch.loading import load_tokenizer

    return Codec.from_transformers(load_tokenizer(checkpoint, trust_remote_code), checkpoint.name)


def load_drafters(settings: Settings, target: Target, threads: int) -> list[Drafter[Any]]:
    specs = [spec for spec in settings.drafts if not (isinstance(spec, str) and spec == "none")]
    if specs and len(specs) < len(settings.drafts):
        raise ForerunError("The draft 'none' cannot be combined with others. Leave it out.")
    if specs and not target.model.info.rollback:
        _log.warning(f"{target.model.info.name} cannot be rolled back, so it will decode plainly.")
        return []
    loader = _Loader(settings, target, threads)
    for i, spec in enumerate(specs):
        if not any(isinstance(spec, str) and spec == earlier for earlier in specs[:i]):
            loader.loaded += loader.load(spec)
    drafters = list(dict.fromkeys(loader.loaded))
    seen: Counter[str] = Counter()
    for drafter in drafters:  # the policy and --show-drafts tell them apart by name
        seen[name := drafter.name] += 1
        drafter.name = name if seen[name] == 1 else f"{name}{seen[name]}"
    return drafters


class _Loader:
    def __init__(self, settings: Settings, target: Target, threads: int) -> None:
        self.loaded: list[Drafter[Any]] = []
        self._settings = settings
        self._target = target
        self._threads = threads
        self._vocab_size = target.model.info.vocab_size
        self._published: dict[frozenset[Path], Drafter[Any]] = {}
        self._lookup = LookupDrafter(HISTORY_TOKENS if settings.share_replies else 0)
        self._recycle = RecycleDrafter(across_requests=settings.share_replies)

    def load(self, spec: Any) -> list[Drafter[Any]]:
        if isinstance(spec, os.PathLike):
            return [self._from_files(open_checkpoint(spec))]
        if not isinstance(spec, str):
            return [PluginDrafter(spec, self._vocab_size)]
        if spec == "auto":
            return self._auto()
        if spec == "lookup":
            return [self._lookup]
        if spec == "recycle":
            return [self._recycle]
        if spec == "mtp":
            return [self._mtp()]
        if spec == "quantized":
            return [self._quantized()]
        if spec == "skip" or spec.startswith("skip:"):
            return [self._skip(spec)]
        if spec.startswith("py:"):
            return [PluginDrafter(make_plugin(spec), self._vocab_size)]
        try:
            checkpoint = open_checkpoint(spec)
        except ForerunError as error:
            if "/" in spec or os.path.exists(spec):
                raise
            raise ForerunError(f"{error} The keywords of --draft are {_KEYWORDS}.") from error
        return [self._from_files(checkpoint)]

    def _auto(self) -> list[Drafter[Any]]:
        target, info = self._target, self._target.model.info
        if info.on_cpu and (built_in := self._made_for_target()):  # they run on the CPU's kernels
            return [*built_in, self._lookup]
        own = sibling(target.config, target.codec.token_id, info.name)
        if own and (model := self._if_available(own)):
            return [*model, self._lookup]  # a sibling knows the target's languages already
        takes_general = own != GENERAL_DRAFT and info.pass_bytes() >= GENERAL_FROM_BYTES
        model = self._if_available(GENERAL_DRAFT) if takes_general else []
        return [*model, self._lookup, self._recycle]

    def _made_for_target(self) -> list[Drafter[Any]]:
        """The drafter that the target's own makers trained with it, if there is one."""
        target = self._target
        if name := assistant(target.config):
            return self._if_available(name)
        try:
            layer = target.checkpoint and open_mtp(target.checkpoint, target)
            return [self._tapped(layer)] if layer else []
        except ForerunError as error:
            _log.warning(f"Going on without the MTP layer: {error}")
            return []

    def _mtp(self) -> Drafter[Any]:
        target = self._target
        if layer := target.checkpoint and open_mtp(target.checkpoint, target):
            return self._tapped(layer)
        raise ForerunError(
            "--draft mtp needs the files of a Qwen3.5 model with its MTP layer, and "
            f"{target.model.info.name} has none. If that layer is in a separate mtp-*.gguf, "
            "give that file as --draft. Otherwise use --draft auto."
        )

    def _tapped(self, published: Published) -> Drafter[Any]:
        # `auto` may have picked what is also named.
        key = frozenset(tensor.path.resolve() for tensor in published.weights.values())
        if key not in self._published:
            dtype, memory = self._settings.draft_dtype, self._memory_left()
            self._published[key] = load_tapped(
                published, self._target, dtype, self._threads, memory
            )
        return self._published[key]

    def _if_available(self, name: str) -> list[Drafter[Any]]:
        try:
            return [self._from_files(open_checkpoint(name))]
        except ForerunError as error:
            _log.warning(f"Going on without the draft {name}: {error}")
            return []

    def _from_files(self, checkpoint: Checkpoint) -> Drafter[Any]:
        settings, target = self._settings, self._target
        if isinstance(checkpoint, FolderCheckpoint) and (
            checkpoint.has(HEADS_FILE) or "medusa_num_heads" in checkpoint.config
        ):
            return load_medusa(checkpoint, target.model, self._threads, settings.draft_dtype)
        if published := open_published(checkpoint, target):
            return self._tapped(published)
        # On a CPU the native kernels draft fastest, whatever runs the target.
        dtype = settings.draft_dtype
        info = target.model.info
        device = None if info.on_cpu or dtype in select.QUANTIZED else info.device
        backend = select.choose_backend(
            checkpoint,
            dtype=dtype,
            backend="auto",
            device=device,
            trust_remote_code=settings.trust_remote_code,
        )
        foreign_codec = self._foreign_codec(checkpoint)
        if dtype == "auto" and backend == "native":
            dtype = self._fastest_dtype(checkpoint)
        model = select.load_model(
            checkpoint,
            dtype=dtype,
            backend=backend,
            device=device,
            threads=self._threads,
            memory=self._memory_left(),
            trust_remote_code=settings.trust_remote_code,
        )
        if not model.info.rollback:
            raise ForerunError(
                f"{checkpoint.name} cannot be rolled back, so it cannot draft. Use --draft lookup."
            )
        if foreign_codec:
            return ForeignDrafter(model, foreign_codec, target.codec, self._vocab_size)
        return ModelDrafter("model", model, self._vocab_size)

    def _foreign_codec(self, checkpoint: Checkpoint) -> Codec | None:
        """A draft's tokenizer, unless its ids mean what the target's do."""
        target = self._target
        if target.checkpoint and _same_tokenizer_file(target.checkpoint, checkpoint):
            return None
        codec = load_codec(checkpoint, self._settings.trust_remote_code)
        return None if target.codec.first_difference(codec) is None else codec

    def _fastest_dtype(self, checkpoint: Checkpoint) -> str:
        parameters = checkpoint.spec.active_parameters
        if checkpoint.quantized or parameters < CACHED_PARAMETERS:
            return "auto"
        return "q5" if parameters > _Q5_FROM * self._target.model.info.pass_bytes() else "q8"

    def _quantized(self) -> Drafter[Any]:
        model, checkpoint = self._target.model, self._target.checkpoint
        if checkpoint is None or select.native_lacks(checkpoint):
            raise ForerunError(
                "--draft quantized needs the files of a model that the native back end knows. "
                "Use --draft lookup, or a small model."
            )
        if checkpoint.quantized or any(linear.dtype for linear in checkpoint.spec.linears):
            raise ForerunError(
                f"{checkpoint.name} is quantised already, so --draft quantized would cost as much "
                "as the target. Use --draft auto."
            )
        dtype = self._settings.draft_dtype
        copy = native.load_model(
            checkpoint,
            dtype="q4" if dtype == "auto" else dtype,
            threads=self._threads,
            memory=self._memory_left(),
            cache_dtype=model.cache_dtype if isinstance(model, NativeModel) else None,
            context=self._settings.context,
        )
        return self._self_drafter("quantized", copy, shares_weights=False)

    def _skip(self, spec: str) -> Drafter[Any]:
        model = self._target.model
        if spec == "skip":
            layers = least_changing_layers(model, self._target.codec)
            _log.info(f"--draft skip chose skip:{','.join(map(str, sorted(layers)))}.")
        else:
            layers = named_layers(spec)
        return self._self_drafter("skip", model.without_layers(layers), shares_weights=True)

    def _self_drafter(self, name: str, model: Model, *, shares_weights: bool) -> Drafter[Any]:
        if isinstance(self._target.model, NativeModel):  # whose models can share a cache
            return SelfDrafter(name, model, shares_weights=shares_weights)
        return ModelDrafter(name, model, self._vocab_size, shares_weights=shares_weights)

    def _memory_left(self) -> int | None:
        footprints = [drafter.footprint for drafter in self.loaded]
        return memory_left(self._settings, self._target.model.info, footprints)


def _same_tokenizer_file(a: Checkpoint, b: Checkpoint) -> bool:
    """It usually is, which spares parsing it a second time before the first token."""
    if not (isinstance(a, FolderCheckpoint) and isinstance(b, FolderCheckpoint)):
        return False
    name = "tokenizer.json"
    return a.has(name) and b.has(name) and filecmp.cmp(a.fetch(name), b.fetch(name), shallow=False)
