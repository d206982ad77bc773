"""What every check of `verify` reports."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from forerun.engine.results import BONUS, CORRECTED, PLAIN

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Drafting:
    """How some tokens came about. Only accepted and refused ones put a drafter to the test."""

    accepted: int
    refused: int
    bonus: int
    accepted_from: dict[str, int]  # by drafter

    @classmethod
    def of(cls, origins: Iterable[str]) -> "Drafting":
        counts = Counter(origins)
        refused, bonus, _ = (counts.pop(origin, 0) for origin in (CORRECTED, BONUS, PLAIN))
        return cls(accepted=counts.total(), refused=refused, bonus=bonus, accepted_from={**counts})

    @property
    def tested(self) -> int:
        return self.accepted + self.refused


def judge(*, failed: bool, tested: bool) -> Verdict:
    return "fail" if failed else "pass" if tested else "inconclusive"
