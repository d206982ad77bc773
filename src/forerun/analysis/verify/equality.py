"""The check that greedy and seeded replies equal plain decoding's, token for token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from forerun.analysis.verify.outcome import Drafting, Verdict, judge
from forerun.analysis.verify.reference import Reference
from forerun.engine.results import Token
from forerun.requests.request import Request
from forerun.runtime import Runtime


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
class Equality:
    verdict: Verdict
    tokens: int  # compared; a reply is not followed past its first difference
    drafting: Drafting
    differences: list[Difference]


def check_equality(
    runtime: Runtime, requests: Sequence[Request], step: Callable[[], None]
) -> Equality:
    """Decode each request plainly and with its own draft length, calling `step` after each."""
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
        step()
    drafting = Drafting.of(token.origin for token in compared)
    failed = not all(difference.rounding_tie for difference in differences)
    return Equality(
        verdict=judge(failed=failed, tested=drafting.tested > 0),
        tokens=len(compared),
        drafting=drafting,
        differences=differences,
    )


def _decode(runtime: Runtime, request: Request) -> list[Token]:
    runtime.forget()  # or lookup would replay the plain reply, and no guess would be refused
    return [token for event in runtime.stream(request) for token in event.tokens]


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
