"""Downloads what loading a model would, without loading it."""

import math
from collections.abc import Iterator, Sequence

from forerun.checkpoint.filenames import HEADS_FILE
from forerun.checkpoint.folder import FolderCheckpoint
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.siblings import assistant, sibling
from forerun.loading.drafters import GENERAL_DRAFT, GENERAL_FROM_BYTES, load_codec, names_files
from forerun.models.drafts import mtp
from forerun.models.multimodal import writer_config


def download(model: str, drafts: Sequence[str]) -> Iterator[str]:
    """Yields each name once its files are all here. A draft that cannot be had is an error."""
    target = open_checkpoint(model)
    codec = load_codec(target, trust_remote_code=False)
    target.weights()
    yield model
    names = [draft for draft in drafts if names_files(draft)]
    if "auto" in drafts and not _has_mtp(target):
        own = assistant(target.config) or sibling(target.config, codec.token_id, model)
        # Whether the general draft pays depends on the dtype, and f32 is the largest.
        widened = sum(4 * math.prod(tensor.shape) for tensor in target.weights().values())
        names += [own] if own else [GENERAL_DRAFT] if widened >= GENERAL_FROM_BYTES else []
    for name in dict.fromkeys(names):
        draft = open_checkpoint(name)
        if isinstance(draft, FolderCheckpoint) and draft.has(HEADS_FILE):
            draft.fetch(HEADS_FILE)
        else:
            draft.weights()
        yield name


def _has_mtp(target: Checkpoint) -> bool:
    return mtp.describe(writer_config(target.config, target.name), target.weights()) is not None
