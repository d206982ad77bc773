"""What the policy is told before a round, and after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.policy.costs import NOTHING_SEEN, Seen
from forerun.policy.draft import Draft


@dataclass(frozen=True, eq=False)
class Demand:
    """One request's part in the coming pass."""

    decoding: bool  # if not, it is still in prefill
    gamma: int | None  # a fixed draft length, or None to leave that to the policy
    written: int  # the tokens of its reply so far
    room: int  # and how many more it may have
    unread: Mapping[str, int]  # for each drafter that can guess for it, the tokens to prefill first
    length: int = 0  # of its prompt and reply


class Timing(NamedTuple):
    rows: int
    seconds: float
    seen: Seen = NOTHING_SEEN


@dataclass
class Observation:
    """What happened in a round. The engine fills it in as the round goes."""

    passes: list[Timing] = field(default_factory=list)  # the target's: one, unless that failed
    steps: list[tuple[str, Timing]] = field(default_factory=list)  # each call of a drafter
    readings: list[tuple[str, Timing]] = field(default_factory=list)  # of a prompt's taps
    asked: set[str] = field(default_factory=set)  # the drafters that guessed
    verified: list[tuple[Draft, Sequence[int]]] = field(default_factory=list)  # with its new tokens
    reply_lengths: list[int] = field(default_factory=list)  # of those that ended
