"""Turns the runs of a race into figures. One that the runs cannot give is None."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

from forerun import theory
from forerun.analysis.bench.race import Run
from forerun.engine.results import Stats, Tally

_Record = TypeVar("_Record", Stats, Tally)


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Speculative against plain decoding on some prompts. Rates are totals over totals."""

    prompts: int
    plain_tokens_per_s: float | None  # tokens after the first, over the time after the first
    tokens_per_s: float | None
    speedup: float | None
    request_speedup: float | None  # the same for all tokens and all time, the prompt's included
    acceptance: float | None  # accepted over drafted
    tokens_per_pass: float | None
    plain_first_token_s: float
    first_token_s: float
    same_text: int | None  # how many replies equal plain's; None for unseeded sampling


@dataclass(frozen=True, kw_only=True)
class Formula:
    """The speed-up formula with measured inputs. Costs are in one-row passes of the target.

    It takes α and γ to be constant, so `--gamma auto`, which drafts most where sure, can beat it.
    """

    alpha: float  # the chance that a guess is kept, once those before it have been
    gamma: float  # the mean depth of a draft, over all passes
    cost_ratio: float  # c: drafting one token deeper
    pass_cost: float  # the mean pass with its draft; the formula as written assumes 1
    expected_tokens: float
    speedup: float
    speedup_with_pass_cost: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    overall: Figures
    tasks: dict[str, Figures]
    differing_prompts: list[int]
    acceptance_by_position: list[float]  # alpha at each depth of a draft
    formula: Formula | None


def compare(plain: Sequence[Run], runs: Sequence[Run]) -> Comparison:
    """`plain` and `runs` are of the same cases in the same order."""
    tally = _total(run.tally for run in runs)
    tested, accepted = tally.tested_at, tally.accepted_at
    tasks = {
        task: _figures(*([run for run in side if run.case.task == task] for side in (plain, runs)))
        for task in dict.fromkeys(run.case.task for run in runs)
    }
    return Comparison(
        overall=_figures(plain, runs),
        tasks=tasks,
        differing_prompts=_differing(plain, runs) or [],
        acceptance_by_position=[accepted[depth] / tested[depth] for depth in sorted(tested)],
        formula=_formula(plain, runs, tally),
    )


def _figures(plain: Sequence[Run], runs: Sequence[Run]) -> Figures:
    alone, drafting = (_total(run.reply.stats for run in side) for side in (plain, runs))
    count, differing = len(runs), _differing(plain, runs)

    def decode_rate(stats: Stats) -> float | None:
        return _ratio(stats.completion_tokens - count or None, stats.decode_s)

    def request_rate(stats: Stats) -> float | None:
        return _ratio(stats.completion_tokens, stats.first_token_s + stats.decode_s)

    return Figures(
        prompts=count,
        plain_tokens_per_s=decode_rate(alone),
        tokens_per_s=decode_rate(drafting),
        speedup=_ratio(decode_rate(drafting), decode_rate(alone)),
        request_speedup=_ratio(request_rate(drafting), request_rate(alone)),
        acceptance=_ratio(drafting.accepted, drafting.drafted),
        tokens_per_pass=_ratio(drafting.completion_tokens - count, drafting.target_passes),
        plain_first_token_s=alone.first_token_s / count,
        first_token_s=drafting.first_token_s / count,
        same_text=None if differing is None else count - len(differing),
    )


def _differing(plain: Sequence[Run], runs: Sequence[Run]) -> list[int] | None:
    sampling = runs[0].case.request.sampling
    if bool(sampling.temperature) and sampling.seed is None:
        return None
    pairs = zip(plain, runs, strict=True)
    return [a.case.number for a, b in pairs if a.reply.token_ids != b.reply.token_ids]


def _formula(plain: Sequence[Run], runs: Sequence[Run], tally: Tally) -> Formula | None:
    plain_passes, passes = (sum(r.reply.stats.target_passes for r in s) for s in (plain, runs))
    step_s = _ratio(sum(run.tally.target_s for run in plain), plain_passes)
    alpha = _ratio(tally.accepted_at.total(), tally.tested_at.total())
    # A tree holds several guesses at one depth, but a pass reaches that depth only once.
    depth = sum(min(n, run.tally.drafts) for run in runs for n in run.tally.drafted_at.values())
    if alpha is None or not step_s or not depth or not passes:
        return None
    gamma = depth / passes
    cost_ratio, pass_cost = tally.draft_s / depth / step_s, tally.target_s / passes / step_s
    # A fractional γ is a mix of the whole lengths on either side of it.
    low, high = (float(theory.expected_tokens(alpha, f(gamma))) for f in (math.floor, math.ceil))
    tokens = low + (high - low) * (gamma % 1)
    return Formula(
        alpha=alpha,
        gamma=gamma,
        cost_ratio=cost_ratio,
        pass_cost=pass_cost,
        expected_tokens=tokens,
        speedup=tokens / (gamma * cost_ratio + 1),
        speedup_with_pass_cost=tokens / (gamma * cost_ratio + pass_cost),
    )


def _total(records: Iterable[_Record]) -> _Record:
    """Field by field."""
    every = list(records)
    sums = {name: reduce(operator.add, (vars(r)[name] for r in every)) for name in vars(every[0])}
    return type(every[0])(**sums)


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
