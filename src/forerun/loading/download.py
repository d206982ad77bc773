"""Downloads what loading a model would, without loading it."""

from collections.abc import Iterator
from functools import partial

from forerun.backends import select
from forerun.checkpoint.filenames import HEADS_FILE, HINTS_FILE
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.tapped.hinted import takes_hints
from forerun.drafters.tapped.medusa import has_heads
from forerun.loading.drafters import Target, choose_drafts, names_files, obtain, open_draft
from forerun.models.drafter_kinds import drafter_kind
from forerun.settings import Settings


def download(settings: Settings) -> Iterator[str]:
    """Yields each name once its files are all here."""
    checkpoint = open_checkpoint(settings.model)
    codec = select.load_codec(checkpoint, trust_remote_code=False)
    checkpoint.weights()
    yield settings.model
    target = Target.of(checkpoint, codec, settings)
    for choice in choose_drafts(list(dict.fromkeys(settings.drafts)), target):
        # Loading can go on with no draft model, but a download that gets none has failed.
        yield from filter(names_files, obtain(choice[:-1] or choice, partial(_fetch, target)))


def _fetch(target: Target, draft: str) -> str:
    if draft == "mtp" and target.mtp:
        target.mtp.refuse_variants()
    elif names_files(draft) and has_heads(checkpoint := open_draft(draft)):
        checkpoint.fetch(HEADS_FILE)
    elif names_files(draft):
        checkpoint.weights()
        if takes_hints(checkpoint):
            checkpoint.fetch(HINTS_FILE)
        if not (checkpoint.is_gguf or drafter_kind(checkpoint.config)):
            select.load_codec(checkpoint, trust_remote_code=False)  # which may need more files
    return draft
