"""Users' own drafters."""

import importlib
import os
import sys
from collections.abc import Sequence
from itertools import islice
from typing import Protocol, runtime_checkable

from forerun.declared import is_whole
from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState
from forerun.drafters.trees import EVEN_MATCH, copied_chain
from forerun.errors import ForerunError


@runtime_checkable
class Plugin(Protocol):
    """A user's drafter, public as `forerun.Drafter`.

    Its guesses are checked as point masses, so it cannot change the output.
    """

    def propose(self, token_ids: Sequence[int], max_tokens: int) -> Sequence[int]:
        """Guess at most `max_tokens` tokens to follow `token_ids`, the prompt and reply so far."""


class PluginDrafter(Drafter[DraftState]):
    state_type = DraftState

    def __init__(self, plugin: Plugin, vocab_size: int) -> None:
        if isinstance(plugin, type) or not callable(getattr(plugin, "propose", None)):
            raise ForerunError(
                f"This {type(plugin).__name__} is not a drafter. Give a keyword, a hub id, a "
                "folder or an object with the method propose(token_ids, max_tokens)."
            )
        self.name = f"py:{type(plugin).__name__}"
        self._plugin = plugin
        self._vocab_size = vocab_size

    def propose(self, asks: Sequence[Ask[DraftState]]) -> list[Answer]:
        return [self._answer(ask.state.context, ask.depth) for ask in asks]

    def _answer(self, context: Context, depth: int) -> Answer:
        # The plug-in gets a copy, so that nothing it does can reach the reply.
        tokens = list(islice(self._plugin.propose(list(context.tokens), depth), depth))
        for token in tokens:
            if not is_whole(token) or not 0 <= token < self._vocab_size:
                raise ValueError(f"{token!r:.40} is not a token id below {self._vocab_size}")
        return copied_chain([int(token) for token in tokens], EVEN_MATCH)


def make_plugin(spec: str) -> Plugin:
    """Call the factory that `py:module:factory` names. The module may be in the current folder."""
    parts = spec.split(":")
    if len(parts) != 3 or not all(parts):
        raise ForerunError(f"{spec!r} names no plug-in. Write py:module:factory.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        plugin: Plugin = getattr(importlib.import_module(parts[1]), parts[2])()
    except (Exception, SystemExit) as error:
        raise ForerunError(
            f"The plug-in {spec} failed to load ({error!r:.200}). Check its name and its code."
        ) from error
    return plugin
