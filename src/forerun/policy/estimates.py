"""What has been learnt so far, and the speeds that follow from it. Only `Policy` changes it."""

import copy
from collections.abc import Mapping
from typing import NamedTuple, Self

from forerun.policy.costs import PassCosts, Seen
from forerun.policy.hit_rates import HitRates
from forerun.policy.rounds import DrafterTraits

MAX_DRAFT_ROWS = 95  # added to one pass: with one request's own row, the kernels' block of 96
_LONGEST_CHAIN = 16  # that a forecast tries; at an acceptance rate of 0.8, more adds under 3%
_FIRST_ACCEPTANCE = 0.7  # hopeful, and typical of a sibling, so that each drafter gets tried
_FIRST_REPLY_LENGTH = 128.0  # a paragraph
_GUESS_MEMORY = 0.99  # about the last 100 guesses of a kind count
_DRAFTER_MEMORY = 0.98  # and the last 50 of a drafter, which has to follow a change of subject
_MARGIN = 1.03  # a predicted gain smaller than this is within the error of the costs
# Prefill is bound by arithmetic and attention, where a small model's lead is less than in bytes.
_PREFILL_FACTOR = 2.5


class Forecast(NamedTuple):
    """The best that chains of one fixed length would do."""

    rate: float  # tokens a second, over all requests
    accepted: float  # guesses that a request keeps in a round; 0 if drafting does not pay


class Estimates:
    def __init__(self, drafters: Mapping[str, DrafterTraits], target: PassCosts) -> None:
        self.drafters = drafters
        self.target = target
        self.steps = {name: PassCosts() for name in drafters}
        self.guesses = HitRates(_GUESS_MEMORY)  # by kind of guess
        self.first_guesses = HitRates(_DRAFTER_MEMORY)  # by drafter
        self.reading_seconds = dict.fromkeys(drafters, 0.0)  # for the taps of a prompt's token
        self.reply_length = _FIRST_REPLY_LENGTH

    def after(self, seen: Seen) -> Self:
        """The same, for passes in that context."""
        estimates = copy.copy(self)
        estimates.target = self.target.after(seen)
        estimates.steps = {name: copy.copy(costs) for name, costs in self.steps.items()}
        return estimates

    def step_seconds(self, drafter: str, rows: int) -> float:
        """Until a drafter is measured, it is taken to cost in proportion to its size."""
        costs = self.steps[drafter]
        return costs(rows) if costs.measured else self.drafters[drafter].size * self.target(rows)

    def acceptance(self, drafter: str) -> float:
        return self.first_guesses.estimate(drafter, _FIRST_ACCEPTANCE)

    def plain(self, requests: int) -> Forecast:
        return Forecast(requests / self.target(requests), 0.0)

    def forecast(self, drafter: str, requests: int) -> Forecast:
        """The speed-up formula of Leviathan et al., with measured costs for c and for the pass."""
        alpha, step = self.acceptance(drafter), self.step_seconds(drafter, requests)
        plain = best = self.plain(requests)
        accepted = 0.0
        for gamma in range(1, min(_LONGEST_CHAIN, MAX_DRAFT_ROWS // requests) + 1):
            accepted += alpha**gamma
            steps = gamma if self.drafters[drafter].stepwise else 1
            seconds = steps * step + self.target(requests * (1 + gamma))
            best = max(best, Forecast(requests * (1 + accepted) / seconds, accepted))
        return best if best.rate > _MARGIN * plain.rate else plain

    def prefill_seconds(self, drafter: str, tokens: int) -> float:
        if tokens <= 1:  # that much rides along with a step
            return 0.0
        if (share := self.drafters[drafter].prefill_share) is not None:
            return max(share * self.target(tokens), tokens * self.reading_seconds[drafter])
        by_size = _PREFILL_FACTOR * self.drafters[drafter].size * self.target(tokens)
        return max(by_size, self.step_seconds(drafter, tokens))
