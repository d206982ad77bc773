"""How many tokens the memory can cache, and the context that this allows."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.interface import ModelInfo
from forerun.backends.native import machine
from forerun.drafters.interface import Footprint
from forerun.engine.prefixes import SLACK_TOKENS
from forerun.engine.settings import Settings
from forerun.errors import ForerunError

_log = logging.getLogger("forerun")
_CACHE_SHARE = 0.8  # of the memory that is free once the weights are loaded
# Left for threads, tokenising and schemas, up to half of that memory. The tokenizer and llguidance
# abort the process when an allocation fails.
_RESERVE_BYTES = 256 * 2**20


def memory_left(settings: Settings, target: ModelInfo, drafters: Sequence[Footprint]) -> int | None:
    """What these weights leave of `--memory`; None if that was not given."""
    if settings.memory_bytes is None:
        return None
    weights = target.weight_bytes + sum(drafter.own_bytes for drafter in drafters)
    return max(0, settings.memory_bytes - weights)


class Capacity(NamedTuple):
    """In tokens, each cached by the target and by every drafter."""

    shared: int  # among any number of requests
    alone: int  # for one request, of which some drafters cache only a window


def cache_capacity(
    settings: Settings, target: ModelInfo, drafters: Sequence[Footprint]
) -> Capacity:
    caching: list[ModelInfo | Footprint] = [target]
    caching += [drafter for drafter in drafters if drafter.cache_bytes_per_token]
    budget: float | None = settings.cache_budget or memory_left(settings, target, drafters)
    if budget is None:
        on_devices = (each.free_device_bytes for each in caching)
        free = (machine.available_memory() if size is None else size for size in on_devices)
        room = min(free)
        budget = max(room / 2, min(_CACHE_SHARE * room, room - _RESERVE_BYTES))
    per_token = sum(each.cache_bytes_per_token for each in caching)
    shared = int(budget / max(1, per_token))
    for drafter in drafters:
        if drafter.max_cache_bytes is not None:
            budget -= drafter.max_cache_bytes
            per_token -= drafter.cache_bytes_per_token
    return Capacity(shared, max(shared, int(budget / max(1, per_token))))


def usable_context(settings: Settings, target: ModelInfo, capacity: Capacity) -> int:
    context, fits = settings.context or target.context, capacity.alone - SLACK_TOKENS
    if context > target.max_context:
        raise ForerunError(
            f"{target.name} has a context of {target.max_context} tokens, not {context}. Lower "
            "--context."
        )
    if context <= fits:
        return context
    memory = "The free memory" if settings.memory is None else "--memory, less the weights,"
    if settings.context or fits < 2:
        raise ForerunError(
            f"{memory} holds a context of {max(0, fits)} tokens, not {context}. Lower --context, "
            "use a smaller --dtype, or give a larger --memory."
        )
    _log.info(f"{memory} limits the context to {fits} of the model's {context} tokens.")
    return fits
