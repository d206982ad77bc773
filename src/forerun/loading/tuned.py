"""Where tuned drafts are kept, and how a model finds its own.

A model's norms are stored exactly in every quantisation, so their hash names it in any file. Models
whose norms were never trained are told apart by a few embeddings, which need only be alike.
"""

import hashlib
import json
import os
import re
from functools import cached_property
from pathlib import Path

import numpy as np
import platformdirs

from forerun import atomic
from forerun.arrays import Floats
from forerun.backends.native.tensors import ModelTensors
from forerun.backends.select import native_lacks
from forerun.checkpoint.interface import Checkpoint, fingerprint
from forerun.drafters.siblings import own_name
from forerun.errors import ForerunError, log
from forerun.models.spec import Norm, Values, parts_of
from forerun.textfile import read_json_object

VARIABLE = "FORERUN_DATA"
DRAFT = "draft"  # in a model's folder
_SAMPLE = "model.json"
_SAMPLED_TOKENS, _SAMPLED_VALUES = (11, 53, 101, 151), 64
_ALIKE = 0.7  # a cosine. Two bits a weight leave about 0.95, and another model about 0


def tuned_draft(checkpoint: Checkpoint) -> Path | None:
    try:
        folder = _Signature(checkpoint).find()
    except RuntimeError:  # there is no home folder
        return None
    return folder / DRAFT if folder and os.path.isdir(folder / DRAFT) else None


def model_folder(checkpoint: Checkpoint) -> Path:
    """For all that tuning keeps of this model. It is private, since replies hold their prompts."""
    signature = _Signature(checkpoint)
    if folder := signature.find():
        return folder
    name = re.sub(r"[^\w.]+", "-", own_name(checkpoint.name).removesuffix(".gguf"))[:60].strip(".-")
    folder = _home() / f"{name}-{signature.norms}-{fingerprint(checkpoint)[:6]}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with atomic.replacing(folder / _SAMPLE) as partial:
        partial.write_text(json.dumps({"embeddings": signature.sample.tolist()}), encoding="utf-8")
    return folder


def _home() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_data_path("forerun")) / "tuned"


class _Signature:
    """Users' folders hold it, so the recipe cannot change."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def find(self) -> Path | None:
        folders = sorted(_home().glob("*-*-*"))
        return next((f for f in folders if f"-{self.norms}-" in f.name and self._fits(f)), None)

    @cached_property
    def norms(self) -> str:
        if not (tensors := self._tensors):
            return fingerprint(self._checkpoint)[:12]
        spec = tensors.spec
        hasher = hashlib.sha256(str(spec.vocab_size).encode())
        for norm in parts_of((spec.norm, *(layer.mixer.pre_norm for layer in spec.layers))):
            if isinstance(norm, Norm) and norm.name:
                weights = norm.offset + tensors.values(Values(norm.name, (norm.size,)))
                hasher.update(weights.tobytes())
        return hasher.hexdigest()[:12]

    @cached_property
    def sample(self) -> Floats:
        if not (tensors := self._tensors):
            return np.ones(1, np.float32)
        spec = tensors.spec
        table = spec.embed_tokens if tensors.has(spec.embed_tokens.name) else spec.lm_head
        rows = tensors.table(table).look_up([token % table.outputs for token in _SAMPLED_TOKENS])
        return rows[:, :_SAMPLED_VALUES].ravel()

    @cached_property
    def _tensors(self) -> ModelTensors | None:
        """None for a model that only torch runs, and that so has no other quantisations."""
        if native_lacks(self._checkpoint):
            return None
        return ModelTensors(self._checkpoint.spec, self._checkpoint.weights(), "auto", 1)

    def _fits(self, folder: Path) -> bool:
        try:
            theirs = np.array(read_json_object(folder / _SAMPLE)["embeddings"], np.float32)
            scale = np.linalg.norm(theirs) * np.linalg.norm(self.sample)
            return bool(theirs @ self.sample >= _ALIKE * scale)
        except (ForerunError, KeyError, TypeError, ValueError):
            log.warning(f"{folder / _SAMPLE} is damaged, so the draft beside it is left out.")
            return False
