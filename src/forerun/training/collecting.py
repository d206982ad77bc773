"""Which replies a run learns from: those to the user's prompts, or to invented ones."""

import time
from collections.abc import Sequence
from math import inf

from forerun.checkpoint.interface import fingerprint
from forerun.checkpoint.source import open_checkpoint
from forerun.digest import digest
from forerun.errors import ForerunError, log
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt
from forerun.runtime import Runtime
from forerun.training.answering import MIN_PROMPTS, Progress, answer, prepare
from forerun.training.inventing import Inventor
from forerun.training.replies import Replies

_TURNS_PER_REPLY = 1000  # numbers, of which a run uses about one, so that no later run repeats it


def source_name(runtime: Runtime, options: Options) -> str:
    """Names all that a reply depends on, apart from its prompt."""
    checkpoint = open_checkpoint(runtime.settings.model)
    weights, eos_ids = fingerprint(checkpoint), sorted(checkpoint.eos_ids)
    dtype = runtime.target.info.dtype
    return digest([weights, dtype, eos_ids, options.max_tokens, runtime.settings.context])


class Given:
    """The replies to a file of prompts, in a folder that may hold others too."""

    seconds = 0.0  # since another run may have made those that are stored

    def __init__(
        self, runtime: Runtime, options: Options, prompts: Sequence[TaskPrompt], replies: Replies
    ) -> None:
        self._runtime, self._replies = runtime, replies
        self._questions = prepare(runtime, prompts, options)
        if (count := len(self._questions)) < MIN_PROMPTS:
            raise ForerunError(
                f"training needs at least {MIN_PROMPTS} distinct prompts that fit the context, and "
                f"there are {count}; a few hundred work well"
            )
        self.identity = digest(sorted(self._questions))
        replies.discard_damaged(self._questions)

    def collect(self, deadline: float, progress: Progress) -> list[str]:
        return self._answer(list(self._questions), deadline, progress)

    def restore(self, keys: list[str], progress: Progress) -> list[str]:
        """Those of an earlier run's replies that can still be had."""
        return self._answer(keys, inf, progress)

    def _answer(self, keys: list[str], deadline: float, progress: Progress) -> list[str]:
        replies = self._replies
        # In an order that follows neither the file nor the split, so any part is a fair sample.
        missing = sorted((key for key in keys if key not in replies), key=lambda key: key[::-1])
        stored, seconds = len(keys) - len(missing), deadline - time.monotonic()
        log.info("%s has %d of the %d replies", replies.folder, stored, len(keys))
        with progress("replies", len(keys), done=stored, logged=True, seconds=seconds) as step:
            work = (self._questions[key] for key in missing)
            answer(self._runtime, work, replies, deadline, MIN_PROMPTS - stored, step)
        if len(answered := [key for key in keys if key in replies]) < len(keys):
            log.info("the time budget allows only %d replies", len(answered))
        return answered


class Invented:
    """All the replies in a folder, and as many more as there is time for."""

    def __init__(
        self, runtime: Runtime, options: Options, languages: Sequence[str], replies: Replies
    ) -> None:
        self._runtime, self._replies = runtime, replies
        self._inventor = Inventor(runtime, options, languages)
        self.identity = "invented"
        replies.discard_damaged(replies.stored())
        self.seconds: float = sum(replies.notes(key)["seconds"] for key in replies.stored())

    def collect(self, deadline: float, progress: Progress) -> list[str]:
        replies, seconds = self._replies, deadline - time.monotonic()
        stored = len(replies.stored())
        log.info("%s has %d replies", replies.folder, stored)
        turns = self._inventor.turns(stored * _TURNS_PER_REPLY)
        with progress("replies", inf, done=stored, logged=True, seconds=seconds) as step:
            answer(self._runtime, turns, replies, deadline, MIN_PROMPTS - stored, step)
        return replies.stored()

    def restore(self, keys: list[str], progress: Progress) -> list[str]:
        kept = [key for key in keys if key in self._replies]
        return kept if len(kept) >= MIN_PROMPTS else self.collect(0, progress)
