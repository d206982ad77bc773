"""How many tokens the memory can cache, and the context that this allows.

The budget is what the weights leave of `--memory`, or else most of what is free after loading.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.backends.interface import CacheBounds, ModelInfo
from forerun.backends.native import machine
from forerun.drafters.interface import Footprint
from forerun.engine.marks import MAX_SAVED
from forerun.errors import ForerunError, log
from forerun.settings import Settings

SLACK_TOKENS = 160  # beyond its tokens, a cache may hold a draft and the rest of a page
_CACHE_SHARE = 0.8  # of the memory that is free once the weights are loaded
# Left for threads, tokenising and schemas, up to half of that memory. The tokenizer and llguidance
# abort the process when an allocation fails.
_RESERVE_BYTES = 256 * 2**20
_SAVED_SHARE = 0.25  # of the budget, for the saved states of one request
_LONGEST = 2**31


def memory_left(settings: Settings, target: ModelInfo, drafters: Sequence[Footprint]) -> int | None:
    """What these weights leave of `--memory`; None if that was not given."""
    if settings.memory_bytes is None:
        return None
    weights = target.weight_bytes + sum(drafter.own_bytes for drafter in drafters)
    return max(0, settings.memory_bytes - weights)


@dataclass(frozen=True)
class Capacity:
    """Its unit is a token, as cached by every layer of the target and of every drafter."""

    shared: int  # among any number of requests
    alone: int  # for one request, of which some drafters cache only a window
    bytes_per_token: int = 1
    bounds: tuple[CacheBounds, ...] = ()
    max_saved: int = 0  # states that a request may save

    def size(self, tokens: int, saved: int | None = None) -> int:
        """Of one request's caches, with so many saved states; by default, with the most."""
        tokens, states = tokens + SLACK_TOKENS, 1 + (self.max_saved if saved is None else saved)
        change = sum(bounds.extra_bytes(tokens, states) for bounds in self.bounds)
        return tokens - (-change // self.bytes_per_token)


def cache_capacity(
    settings: Settings, target: ModelInfo, drafters: Sequence[Footprint]
) -> Capacity:
    caching: list[ModelInfo | Footprint] = [target]
    caching += [each for each in drafters if each.cache_bytes_per_token or each.cache_bounds]
    budget: float | None = settings.cache_budget or memory_left(settings, target, drafters)
    if budget is None:
        on_devices = (each.free_device_bytes for each in caching)
        free = (machine.available_memory() if size is None else size for size in on_devices)
        room = min(free)
        budget = max(room / 2, min(_CACHE_SHARE * room, room - _RESERVE_BYTES))
    bounds = tuple(each.cache_bounds for each in caching if each.cache_bounds)
    max_saved = _max_saved(bounds, budget) if settings.share_prefixes else 0
    per_token = unwindowed = max(1, sum(each.cache_bytes_per_token for each in caching))
    shared = int(budget / per_token)
    for drafter in drafters:
        if drafter.max_cache_bytes is not None:
            budget -= drafter.max_cache_bytes
            unwindowed -= drafter.cache_bytes_per_token
    # Where the size is not in proportion to the tokens, the windows' saving is left unused.
    alone = shared if bounds else max(shared, int(budget / max(1, unwindowed)))
    return Capacity(shared, alone, per_token, bounds, max_saved)


def _max_saved(bounds: Sequence[CacheBounds], budget: float) -> int:
    """The first one's windows do not count, since they take no more than the whole past would."""
    if not bounds:  # any length is in reach, and marks only say which to keep on disk
        return MAX_SAVED
    room, state = _SAVED_SHARE * budget, sum(each.state_bytes for each in bounds)
    if state > room:
        log.info("Memory is too short to save states, so a chat may be read again each turn.")
        return 0
    windows = sum(each.sliding_bytes_per_token * each.sliding_tokens for each in bounds)
    return min(MAX_SAVED, max(1, int(room / (state + windows))))


def usable_context(settings: Settings, target: ModelInfo, capacity: Capacity) -> int:
    context = settings.context or target.context
    fits = bisect_right(range(_LONGEST), capacity.alone, key=capacity.size) - 1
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
    log.info(f"{memory} limits the context to {fits} of the model's {context} tokens.")
    return fits
