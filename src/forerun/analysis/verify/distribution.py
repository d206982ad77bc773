"""The check that unseeded replies, which the rejection rule serves, follow the target.

It draws many short replies to one prompt. If nothing is wrong, the tokens that follow any one
prefix are independent draws from the target's distribution there, whoever drafted them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from queue import SimpleQueue

import numpy as np

from forerun.analysis.fit import Cells, Fit, goodness_of_fit, pool
from forerun.analysis.verify.outcome import Drafting, Verdict, judge
from forerun.analysis.verify.reference import Reference
from forerun.engine.results import Event, Token
from forerun.errors import ForerunError
from forerun.requests.request import Request
from forerun.runtime import Runtime

# The prompt's pass gives the first token, and a draft leaves room for the target's own last one.
# So four tokens are the fewest that test a guess, a guess that follows a guess, and a bonus.
REPLY_TOKENS = 4
FALSE_ALARM_RATE = 0.001
LEVEL = FALSE_ALARM_RATE / REPLY_TOKENS  # each position's share of it

_MIN_VISITS = 10  # a rarer prefix is not worth a pass of the target
_WAVE = 64  # requests in the engine at once


@dataclass(frozen=True, kw_only=True)
class Position:
    position: int  # in the reply, counted from 1
    cells: list[Cells]  # one group for each prefix that was tested
    drafting: Drafting  # of the tokens in `cells`
    fit: Fit

    @property
    def failed(self) -> bool:
        return self.fit.p_value <= LEVEL

    @property
    def tests_drafting(self) -> bool:
        return self.drafting.tested > 0 and self.fit.degrees_of_freedom > 0

    @property
    def impossible_tokens(self) -> list[int]:
        return sorted({int(token) for group in self.cells for token in group.impossible})


@dataclass(frozen=True, kw_only=True)
class Distribution:
    verdict: Verdict
    tokens: int
    drafting: Drafting
    positions: list[Position]

    @property
    def missable_bias(self) -> float | None:
        """The largest over the positions that tested drafting."""
        biases = [each.fit.missable_bias for each in self.positions if each.tests_drafting]
        return max(biases, default=None)


def check_distribution(
    runtime: Runtime, request: Request, samples: int, step: Callable[[], None]
) -> Distribution:
    """Draw `samples` replies to an unseeded request, calling `step` after each, and test them."""
    request = replace(request, max_tokens=REPLY_TOKENS, eos_ids=frozenset(), stop=())
    runtime.forget()
    replies = []
    for reply in _draw(runtime, request, samples):
        replies.append(reply)
        step()
    reference, random = Reference(runtime.target, request), np.random.default_rng(0)
    positions = [_test(reference, replies, index, random) for index in range(REPLY_TOKENS)]
    return Distribution(
        verdict=judge(
            failed=any(position.failed for position in positions),
            tested=any(position.tests_drafting for position in positions),
        ),
        tokens=sum(map(len, replies)),
        drafting=Drafting.of(token.origin for reply in replies for token in reply),
        positions=positions,
    )


def _draw(runtime: Runtime, request: Request, samples: int) -> Iterator[list[Token]]:
    drawn = 0
    while drawn < samples:
        # The first reply runs alone, and leaves the prompt's cache for the others to start from.
        size = min(_WAVE, samples - drawn) if drawn else 1
        inboxes: list[SimpleQueue[Event | ForerunError]] = [SimpleQueue() for _ in range(size)]
        with ExitStack() as jobs:
            for inbox in inboxes:
                jobs.callback(runtime.submit(request, inbox.put).cancel)
            yield from map(_collect, inboxes)
        drawn += size


def _collect(inbox: SimpleQueue[Event | ForerunError]) -> list[Token]:
    tokens: list[Token] = []
    while True:
        event = inbox.get()
        if isinstance(event, ForerunError):
            raise event
        tokens += event.tokens
        if event.reply is not None:
            return tokens


def _test(
    reference: Reference, replies: Sequence[list[Token]], index: int, random: np.random.Generator
) -> Position:
    following: defaultdict[tuple[int, ...], list[Token]] = defaultdict(list)
    for reply in replies:
        following[tuple(token.id for token in reply[:index])].append(reply[index])
    # Which prefixes are tested depends on earlier tokens only, so the choice cannot bias the test.
    tested = {prefix: seen for prefix, seen in following.items() if len(seen) >= _MIN_VISITS}
    cells = []
    for prefix, seen in sorted(tested.items()):
        logits, sampler = reference.logits(prefix), reference.sampler(prefix)
        counts = np.bincount([token.id for token in seen], minlength=len(logits))
        nearby = [sampler.probs(nudged) for nudged in reference.nearby(logits)]
        cells.append(pool(counts, sampler.probs(logits), nearby))
    return Position(
        position=index + 1,
        cells=cells,
        drafting=Drafting.of(token.origin for seen in tested.values() for token in seen),
        fit=goodness_of_fit(cells, LEVEL, random),
    )
