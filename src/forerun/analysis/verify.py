"""Whether drafting leaves a model's output unchanged.

Greedy and seeded replies must equal plain decoding's, token for token. Unseeded ones, which the
rejection rule serves, must follow the target's distribution. That check draws many short replies to
one prompt. If nothing is wrong, the tokens that follow any one prefix are independent draws from
the target's distribution there, whoever drafted them. A drafter is tested only where it guesses.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import repeat, zip_longest
from typing import Any, Literal

import numpy as np

from forerun.analysis.fit import FALSE_ALARM_RATE, POWER, Cells, Fit, goodness_of_fit, pool
from forerun.analysis.reference import Reference
from forerun.engine.results import BONUS, CORRECTED, PLAIN, Token
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.runtime import Runtime
from forerun.sampling.params import SamplingParams

Verdict = Literal["pass", "fail", "inconclusive"]

DEFAULT_GAMMA = 4
# The prompt's pass gives the first token, and a draft leaves room for the target's own last one.
# So four tokens are the fewest that test a guess, a guess that follows a guess, and a bonus.
REPLY_TOKENS = 4
LEVEL = FALSE_ALARM_RATE / REPLY_TOKENS  # each position's share of the false alarms

_TOP_K = 4  # keeps unseeded replies to few enough prefixes that each is seen often
_MIN_VISITS = 10  # a rarer prefix is not worth a pass of the target

# One reply is open-ended; the other repeats its prompt, so that lookup has something to find.
_PROMPTS = (
    "Tell a short story about a ferry that left without its captain.",
    "Mend the spelling: The kettel is on the stove, the cups are on the tabel, and the tea is in "
    "the tin on the shelf.",
)
# Completed as it is. The next token is all but certain, so no samples are spread over the position
# that is never drafted, and the tokens after it are wide open.
_OPENING = "We saw all sorts of ships, all sorts of people and all sorts"


@dataclass(frozen=True, kw_only=True)
class Origins:
    """How some tokens came about. Only accepted and refused ones put a drafter to the test."""

    accepted: int
    refused: int
    bonus: int
    accepted_from: dict[str, int]  # by drafter


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first place at which two replies part. A token of None means that its reply had ended."""

    prompt: int  # counted from 1, like `position`
    position: int
    plain_token: int | None
    speculative_token: int | None
    top_two_gap: float  # between the target's two largest logits there
    rounding_tie: bool  # the back end's rounding can give either token


@dataclass(frozen=True, kw_only=True)
class Equality(Origins):
    verdict: Verdict
    tokens: int  # compared; a reply is not followed past its first difference
    differences: list[Difference]


@dataclass(frozen=True, kw_only=True)
class Position(Fit, Origins):
    """The unseeded tokens at one place in the reply, after the prefixes that were tested."""

    position: int  # counted from 1
    failed: bool
    impossible_tokens: list[int]
    cells: list[Cells] = field(repr=False)  # one group for each prefix


@dataclass(frozen=True, kw_only=True)
class Distribution(Origins):
    verdict: Verdict
    tokens: int
    positions: list[Position]
    missable_bias: float | None  # the largest over the positions that tested drafting
    false_alarm_rate: float = FALSE_ALARM_RATE
    power: float = POWER
    sampling: SamplingParams = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Verification:
    gamma: int
    verdict: Verdict
    greedy: Equality
    seeded: Equality
    unseeded: Distribution
    crowded_out: list[str]  # named drafters that the others left with no accepted guess


def verify(
    runtime: Runtime, prompt: str | None, seeded: Options, samples: int, step: Callable[[], None]
) -> Verification:
    """Run the three checks, calling `step` after each of the `samples` unseeded replies."""
    gamma = runtime.settings.gamma if isinstance(runtime.settings.gamma, int) else DEFAULT_GAMMA

    def prepare(text: str, options: Options) -> Request:
        return replace(runtime.prepare(text, options), gamma=gamma)  # a fixed length always drafts

    top_k = _TOP_K if seeded.top_k is None else seeded.top_k
    unseeded = replace(seeded, seed=None, max_tokens=REPLY_TOKENS, top_k=top_k)
    if prompt is None:
        unseeded = replace(unseeded, raw=True, system=None, template_args=None)
    sampled = prepare(_OPENING if prompt is None else prompt, unseeded)
    if sampled.max_tokens < REPLY_TOKENS:
        raise ForerunError(
            f"the context must hold {REPLY_TOKENS} tokens after the prompt; "
            "give a shorter prompt or a larger --context"
        )
    prompts: tuple[str, ...] = _PROMPTS if prompt is None else (prompt,)
    if not (gamma and runtime.drafters):  # no run could be conclusive
        prompts, samples = (), 0
    greedy = replace(seeded, temperature=0.0, seed=None)
    checks = (
        check_equality(runtime, [prepare(text, greedy) for text in prompts]),
        check_equality(runtime, [prepare(text, seeded) for text in prompts]),
        check_distribution(runtime, sampled, samples, step),
    )
    # Combined drafters compete for each round, and a refused token does not say whose it was.
    combined = len(runtime.drafters) > 1 and len(runtime.settings.drafts) > 1
    seen = {name for check in checks for name in check.accepted_from}
    unseen = [drafter.name for drafter in runtime.drafters if combined and drafter.name not in seen]
    verdicts = {check.verdict for check in checks}
    return Verification(
        gamma=gamma,
        verdict=_judge(failed="fail" in verdicts, tested=verdicts == {"pass"} and not unseen),
        greedy=checks[0],
        seeded=checks[1],
        unseeded=checks[2],
        crowded_out=unseen,
    )


def check_equality(runtime: Runtime, requests: Sequence[Request]) -> Equality:
    """Decode each request plainly and with its own draft length."""
    compared: list[Token] = []
    differences = []
    for number, request in enumerate(requests, 1):
        plain = [token.id for token in _decode(runtime, replace(request, gamma=0))]
        tokens = _decode(runtime, request)
        for index, pair in enumerate(zip_longest(plain, [token.id for token in tokens])):
            if pair[0] != pair[1]:
                reference = Reference(runtime.target, request)
                differences.append(_explain(reference, number, plain[:index], *pair))
                del tokens[index + 1 :]
                break
        compared += tokens
    origins = _origins(compared)
    failed = not all(difference.rounding_tie for difference in differences)
    verdict = _judge(failed=failed, tested=bool(origins["accepted"] or origins["refused"]))
    return Equality(verdict=verdict, tokens=len(compared), differences=differences, **origins)


def _decode(runtime: Runtime, request: Request) -> list[Token]:
    runtime.forget()  # or lookup would replay the plain reply, and no guess would be refused
    return list(runtime.finish(request).tokens)


def _explain(
    reference: Reference, prompt: int, common: list[int], plain: int | None, speculative: int | None
) -> Difference:
    logits, sampler = reference.logits(common), reference.sampler(common)
    second, first = np.partition(logits, -2)[-2:]
    # A seeded token turns on noise and filters too, so a tie is judged by picking, not by the gap.
    reachable = {sampler.pick(nudged) for nudged in reference.nearby(logits)}
    return Difference(
        prompt=prompt,
        position=len(common) + 1,
        plain_token=plain,
        speculative_token=speculative,
        top_two_gap=float(first - second),
        rounding_tie={plain, speculative} <= reachable,
    )


def check_distribution(
    runtime: Runtime, request: Request, samples: int, step: Callable[[], None]
) -> Distribution:
    """Draw `samples` replies to an unseeded request, calling `step` after each, and test them."""
    request = replace(request, eos_ids=frozenset(), stop=())
    runtime.forget()
    replies: list[Sequence[Token]] = []
    # The first reply runs alone, and leaves the prompt's cache for the others to start from.
    for count in min(samples, 1), samples - 1:
        with closing(runtime.run_many(repeat(request, count))) as results:
            for _, result in results:
                if isinstance(result, ForerunError):
                    raise result
                replies.append(result.tokens)
                step()
    reference, random = Reference(runtime.target, request), np.random.default_rng(0)
    positions = [_test(reference, replies, index, random) for index in range(REPLY_TOKENS)]
    telling = [p for p in positions if (p.accepted or p.refused) and p.degrees_of_freedom]
    return Distribution(
        verdict=_judge(failed=any(each.failed for each in positions), tested=bool(telling)),
        tokens=sum(map(len, replies)),
        positions=positions,
        missable_bias=max((each.missable_bias for each in telling), default=None),
        sampling=request.sampling,
        **_origins(token for reply in replies for token in reply),
    )


def _test(
    reference: Reference, replies: list[Sequence[Token]], index: int, random: np.random.Generator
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
    fit = goodness_of_fit(cells, LEVEL, random)
    return Position(
        position=index + 1,
        failed=fit.p_value <= LEVEL,
        impossible_tokens=sorted({int(token) for group in cells for token in group.impossible}),
        cells=cells,
        **vars(fit),
        **_origins(token for seen in tested.values() for token in seen),
    )


def _origins(tokens: Iterable[Token]) -> dict[str, Any]:
    """The fields of `Origins`."""
    rest = Counter(token.origin for token in tokens)
    refused, bonus, _ = (rest.pop(origin, 0) for origin in (CORRECTED, BONUS, PLAIN))
    return {"accepted": rest.total(), "refused": refused, "bonus": bonus, "accepted_from": {**rest}}


def _judge(*, failed: bool, tested: bool) -> Verdict:
    return "fail" if failed else "pass" if tested else "inconclusive"
