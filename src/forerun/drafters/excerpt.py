"""The part of a long text that a draft model reads: its opening, and its most recent tokens.

On a CPU, reading all of a long prompt would take most of the time that drafting saves, and would
make every step slower too. The opening has the instructions, and the first tokens, on which
attention leans.
"""

from collections.abc import Sequence
from typing import NamedTuple

from forerun._kernels import PAGE
from forerun.backends.interface import Model
from forerun.drafters.interface import Context

OPENING = 384
LONGEST_READ = 1024  # before a reply, the opening included
LONGEST_KEPT = 3 * LONGEST_READ  # a conversation that has grown past this is read afresh
_SHORTEST_KEPT = 2 * OPENING  # and so is one that was cut back, and has too few recent tokens
_ROOM_FOR_A_REPLY = 512  # in the draft's own context


class Excerpt(NamedTuple):
    skipped: int = 0  # tokens after the opening: whole pages, so that few need be tried on disk

    def length(self, whole: int) -> int:
        """How much of it lies within the text's first `whole` tokens."""
        return max(min(whole, OPENING), whole - self.skipped)

    def of(self, tokens: Sequence[int], start: int = 0, end: int | None = None) -> list[int]:
        """From one of its own positions to another."""
        end = self.length(len(tokens)) if end is None else end
        recent = tokens[max(start, OPENING) + self.skipped : end + self.skipped]
        return [*tokens[start : min(end, OPENING)], *recent]

    def continued(self, read: int, whole: int, context: int) -> "Excerpt":
        """The one for a text of `whole` tokens, if the draft has `read` tokens of this one."""
        length, longest = self.length(whole), min(LONGEST_KEPT, context - _ROOM_FOR_A_REPLY)
        goes_on = read > OPENING and length - read <= LONGEST_READ
        if goes_on and _SHORTEST_KEPT <= length <= longest:
            return self
        return Excerpt(max(0, -(-(whole - LONGEST_READ) // PAGE) * PAGE))


def first_excerpt(model: Model, tokens: Sequence[int], context: Context) -> Excerpt:
    """For a draft with nothing in memory: the one of which the disk leaves it least to read."""
    if not model.info.on_cpu:
        return Excerpt()
    whole, disk, empty = len(tokens), context.disk, model.new_cache()
    unread = {Excerpt().continued(0, whole, model.info.context): LONGEST_READ}
    oldest = max(0, whole - LONGEST_KEPT) // PAGE * PAGE
    for each in map(Excerpt, range(oldest, whole - OPENING, PAGE) if context.target_cache else ()):
        if disk.shared(empty, each.of(tokens, 0, OPENING + PAGE)) > OPENING:
            read = disk.reach(empty, each.of(tokens))
            if each.continued(read, whole, model.info.context) == each:
                unread[each] = each.length(whole) - read
    return min(unread, key=unread.__getitem__)
