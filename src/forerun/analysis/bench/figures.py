"""Turns the runs of a race into figures. One that the runs cannot give is None."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from forerun import theory
from forerun.analysis.bench.race import Run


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
    """The speed-up formula with measured inputs. Costs are in one-row passes of the target."""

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
    tested = sum((run.tally.tested_at for run in runs), Counter[int]())
    accepted = sum((run.tally.accepted_at for run in runs), Counter[int]())
    return Comparison(
        overall=_figures(plain, runs),
        tasks={
            task: _figures(_of_task(plain, task), _of_task(runs, task))
            for task in dict.fromkeys(run.case.task for run in runs)
        },
        differing_prompts=_differing(plain, runs) or [],
        acceptance_by_position=[accepted[depth] / tested[depth] for depth in sorted(tested)],
        formula=_formula(plain, runs, _ratio(accepted.total(), tested.total())),
    )


def _of_task(runs: Sequence[Run], task: str) -> list[Run]:
    return [run for run in runs if run.case.task == task]


def _figures(plain: Sequence[Run], runs: Sequence[Run]) -> Figures:
    stats = [run.reply.stats for run in runs]
    differing = _differing(plain, runs)
    return Figures(
        prompts=len(runs),
        plain_tokens_per_s=_decode_rate(plain),
        tokens_per_s=_decode_rate(runs),
        speedup=_ratio(_decode_rate(runs), _decode_rate(plain)),
        request_speedup=_ratio(_request_rate(runs), _request_rate(plain)),
        acceptance=_ratio(sum(s.accepted for s in stats), sum(s.drafted for s in stats)),
        tokens_per_pass=_ratio(_decoded(runs), _passes(runs)),
        plain_first_token_s=fmean(run.reply.stats.first_token_s for run in plain),
        first_token_s=fmean(s.first_token_s for s in stats),
        same_text=None if differing is None else len(runs) - len(differing),
    )


def _differing(plain: Sequence[Run], runs: Sequence[Run]) -> list[int] | None:
    sampling = runs[0].case.request.sampling
    if bool(sampling.temperature) and sampling.seed is None:
        return None
    pairs = zip(plain, runs, strict=True)
    return [a.case.number for a, b in pairs if a.reply.token_ids != b.reply.token_ids]


def _formula(plain: Sequence[Run], runs: Sequence[Run], alpha: float | None) -> Formula | None:
    step_s = _ratio(sum(run.tally.target_s for run in plain), _passes(plain))
    # A tree holds several guesses at one depth, but a pass reaches that depth only once.
    depth = sum(min(n, run.tally.drafts) for run in runs for n in run.tally.drafted_at.values())
    if alpha is None or not step_s or not depth or not _passes(runs):
        return None
    gamma = depth / _passes(runs)
    cost_ratio = sum(run.tally.draft_s for run in runs) / depth / step_s
    pass_cost = sum(run.tally.target_s for run in runs) / _passes(runs) / step_s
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


def _decoded(runs: Sequence[Run]) -> int:
    return sum(run.reply.stats.completion_tokens - 1 for run in runs)


def _passes(runs: Sequence[Run]) -> int:
    return sum(run.reply.stats.target_passes for run in runs)


def _decode_rate(runs: Sequence[Run]) -> float | None:
    return _ratio(_decoded(runs) or None, sum(run.reply.stats.decode_s for run in runs))


def _request_rate(runs: Sequence[Run]) -> float | None:
    stats = [run.reply.stats for run in runs]
    seconds = sum(s.first_token_s + s.decode_s for s in stats)
    return _ratio(sum(s.completion_tokens for s in stats), seconds)


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
