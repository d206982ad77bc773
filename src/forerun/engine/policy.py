"""How much to draft: the most expected tokens a second, by what has been measured.

Time and tokens are compared at the going rate, the tokens a second that ordinary rounds reach. A
draft step or a row is taken when it should add more tokens than its time would yield at that rate.
The policy reads no clock and runs no model; it is told what things cost and what came true.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from forerun.engine.calibration import HitRates
from forerun.engine.costs import COLD_PASSES, PassCosts
from forerun.engine.draft import Candidate, Draft

MAX_DRAFT_ROWS = 95  # that the policy adds to one pass
_LONGEST_PLAN = 16
_FIRST_ACCEPTANCE = 0.7
_MARGIN = 1.03  # a predicted gain smaller than this is within the error of the costs
_NEGLIGIBLE = 0.01  # of a pass: a drafter this cheap is always asked
_PROBE_SHARE = 0.01  # of the time goes to each idle drafter, to see whether it would pay again
# Reading is bound by arithmetic and attention, where a small model's lead is less than in bytes.
_READING_FACTOR = 2.5
_HOPELESS = 0.01
_PLAIN_EVERY = 64  # rounds; the cost of not drafting has to stay known too

_Pool = list[tuple[Candidate, Draft]]


class Plan(NamedTuple):
    """The best that drafts of one fixed length would do."""

    rate: float  # tokens a second, over all requests
    kept: float  # guesses that a request keeps in a round; 0 if drafting does not pay


class Policy:
    def __init__(self) -> None:
        self.target = PassCosts()
        self.guesses = HitRates()
        self.reply_length = 128.0  # a running mean
        self._steps: defaultdict[str, PassCosts] = defaultdict(PassCosts)
        self._expected_share: dict[str, float] = {}
        self._acceptance = HitRates(memory=0.98)
        self._credit: defaultdict[str, float] = defaultdict(float)
        self._rounds = -4  # so that the fourth is plain

    def expect(self, drafter: str, share: float) -> None:
        """Until a drafter is measured, take its step to cost this share of the target's pass."""
        self._expected_share[drafter] = share

    def step_cost(self, drafter: str, rows: int) -> float:
        costs = self._steps[drafter]
        if costs.observations > COLD_PASSES + 1:
            return costs(rows)
        return self._expected_share.get(drafter, 0.0) * self.target(rows)

    def acceptance(self, drafter: str) -> float:
        return self._acceptance.estimate(drafter, _FIRST_ACCEPTANCE)

    def plain(self, requests: int) -> Plan:
        return Plan(requests / self.target(requests), 0.0)

    def plan(self, drafter: str, requests: int) -> Plan:
        """The speed-up formula of Leviathan et al., with measured costs for c and for the pass."""
        alpha, step = self.acceptance(drafter), self.step_cost(drafter, requests)
        plain = best = self.plain(requests)
        kept = 0.0
        for gamma in range(1, min(_LONGEST_PLAN, MAX_DRAFT_ROWS // requests) + 1):
            kept += alpha**gamma
            rate = requests * (1 + kept) / (gamma * step + self.target(requests * (1 + gamma)))
            best = max(best, Plan(rate, kept))
        return best if best.rate > _MARGIN * plain.rate else plain

    def worth_reading(
        self, drafter: str, plan: Plan, requests: int, *, unread: int, written: int, room: int
    ) -> bool:
        """Whether the rest of a reply should repay a draft model's catching up with it."""
        to_come = min(room, max(self.reply_length, written))
        saving = to_come * (1 / self.plain(requests).rate - 1 / plan.rate)
        if unread <= 1:
            return saving > 0
        least = _READING_FACTOR * self._expected_share.get(drafter, 0.0) * self.target(unread)
        return saving > max(least, self.step_cost(drafter, unread))

    def worth_asking(self, drafter: str, requests: int, rate: float) -> bool:
        """Whether to call a drafter that answers all at once."""
        cost = self.step_cost(drafter, requests)
        cheap = cost < _NEGLIGIBLE * self.target(requests)
        return cheap or requests * self.acceptance(drafter) > rate * cost

    def probes(self, drafter: str, requests: int, unread: int) -> bool:
        """Call once in each round that a drafter sits out. True when it has earned a try."""
        self._credit[drafter] += _PROBE_SHARE * self.target(requests)
        if self._credit[drafter] < self.step_cost(drafter, 1 + unread):
            return False
        self._credit[drafter] = 0.0
        return True

    def rests(self) -> bool:
        """Call once a round. True if it should be plain, to measure what drafting is up against."""
        self._rounds += 1
        return self._rounds % _PLAIN_EVERY == 0

    def frontier(
        self, drafter: str, drafts: Sequence[Draft], rows: int, rate: float, *, trees: bool
    ) -> list[list[Candidate]]:
        """For each draft, the nodes that the next draft step should continue; none to stop.

        `rows` is what the pass holds without guesses. Only nodes that exist are looked at, so
        whether a token is drawn never depends on that token.
        """
        alpha = self.acceptance(drafter)
        pool, taken = _pool(drafts, trees)
        count = self._best_count(pool, rows + taken, rate)
        used = rows + taken + count
        # A new guess takes another row, or that of the weakest guess so far. Rows come in tiles,
        # so one dear row may open the way to several cheap ones.
        row = min((self.target(used + n) - self.target(used)) / n for n in (1, 2, 4, 8))
        row_price = min(rate * row, pool[count - 1][0].reach if count else math.inf)
        first_step = self.step_cost(drafter, 1)
        node_price = row_price + rate * (self.step_cost(drafter, 5) - first_step) / 4
        chosen, surplus = [], 0.0
        for draft in drafts:
            picked: set[Candidate] = set()
            for node in draft.nodes if trees else [draft.root, *draft.best_chain()]:
                gain = node.reach * (1 - node.covered) * alpha - node_price
                if gain > 0 and drafter not in node.asked and len(node.path) < draft.depth:
                    unread = {n for n in draft.lineage(node) if drafter not in n.asked} - picked
                    surplus += gain - node_price * (len(unread) - 1)
                    picked |= unread
            chosen.append([node for node in draft.nodes if node in picked])
        pays = surplus > rate * first_step and taken + count < MAX_DRAFT_ROWS
        return chosen if pays else [[] for _ in drafts]

    def offer(
        self, drafts: Sequence[Draft], rows: int, spent: float, rate: float, *, trees: bool
    ) -> None:
        """Share the pass's rows among the likeliest guesses of all requests.

        `rows` is what the pass holds without guesses, and `spent` the time that drafting took.
        """
        pool, taken = _pool(drafts, trees)
        certain = sum(node.reach for draft in drafts for node in draft.nodes if node.offered)
        tokens = accumulate((node.reach for node, _ in pool), initial=certain)
        # A round that can beat the going rate should not be slowed down to it.
        rate = max(
            rate, *(t / (spent + self.target(n)) for n, t in enumerate(tokens, rows + taken))
        )
        for node, draft in pool[: self._best_count(pool, rows + taken, rate)]:
            draft.offer(node)

    def _best_count(self, pool: _Pool, rows: int, rate: float) -> int:
        """How many of the pool's guesses are worth rows beyond `rows`."""
        tokens = accumulate((node.reach for node, _ in pool), initial=0.0)
        worth = [t - rate * self.target(n) for n, t in enumerate(tokens, rows)]
        return worth.index(max(worth))

    def observe_step(self, drafter: str, rows: int, seconds: float) -> None:
        self._steps[drafter].observe(rows, seconds)

    def observe_pass(self, rows: int, seconds: float) -> None:
        for costs in (self.target, *self._steps.values()):
            costs.age()
        self.target.observe(rows, seconds)

    def observe_tokens(self, draft: Draft, emitted: Sequence[int]) -> None:
        """Every guess whose truth is now known counts, whether or not it was given a row."""
        truths = draft.truths(emitted)
        for node, token in truths.items():
            for drafter, first_guess in node.asked.items():
                self._acceptance.record(drafter, first_guess == token)
        for node in draft.nodes[1:]:
            if (parent := draft.nodes[node.parent]) in truths:
                self.guesses.record(node.kind, node.token == truths[parent])

    def observe_reply(self, length: int) -> None:
        self.reply_length += 0.25 * (length - self.reply_length)


def _pool(drafts: Sequence[Draft], trees: bool) -> tuple[_Pool, int]:
    """The guesses that could be given rows, likeliest first, and the number that have rows."""
    taken = sum(draft.num_offered - 1 for draft in drafts)
    pool = [
        (node, draft)
        for draft in drafts
        for node in (draft.nodes if trees else draft.best_chain())
        if node.reach > _HOPELESS and not node.offered
    ]
    pool.sort(key=lambda pair: -pair[0].reach)  # stable, so parents stay before children
    return pool[: max(0, MAX_DRAFT_ROWS - taken)], taken
