"""What a drafter gains on held-out replies.

Greedy text does not depend on the drafter. So replaying the drafts against the stored reply gives
the passes that decoding would take. A short race then shows what such a pass costs. In use, the
engine shapes each draft itself, so its counts differ a little.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.analysis.bench import figures
from forerun.analysis.bench.race import Case, race
from forerun.backends.interface import Model, Output
from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState, Path
from forerun.drafters.trees import one_chain
from forerun.requests.options import Options
from forerun.runtime import Runtime
from forerun.sampling.guess import Guess
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler
from forerun.training.replies import Example

RESAMPLES = 10_000
_TIMED_PROMPTS, _TIMED_TOKENS = 4, 32
_SHORTEST = 4  # tokens of a timed reply. The first is not timed, and the last is not drafted

# For each (example, place in its reply): the guesses at what follows the token at that place.
Drafts = Callable[[Sequence[tuple[int, int]]], Sequence[Sequence[Guess]]]
Replayer = Callable[[Sequence[Example]], Drafts]


@dataclass
class Decoding:
    """The decoding of one reply, from its first token on."""

    tokens: int = 0
    passes: int = 0
    tested: int = 0  # places where a guess was compared with the target's token
    accepted: int = 0


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    low: float  # the 95% interval of after - before
    high: float


def replay(examples: Sequence[Example], drafts: Drafts) -> list[Decoding]:
    """Decode all the examples in step, so that the drafter can work in batches."""
    counts = [Decoding() for _ in examples]
    while places := [
        (index, count.tokens)
        for index, count in enumerate(counts)
        if count.tokens < len(examples[index].reply) - 1
    ]:
        for (index, place), guesses in zip(places, drafts(places), strict=True):
            count = counts[index]
            count.passes += 1
            for token in examples[index].reply[place + 1 :]:
                count.tokens += 1
                count.tested += bool(guesses)
                kept = next((guess for guess in guesses if guess.token == token), None)
                if kept is None:
                    break
                count.accepted += 1
                guesses = kept.children
    return counts


def asked_drafts(
    drafter: Drafter[Any], target: Model, examples: Sequence[Example], gamma: int
) -> Drafts:
    """A drafter's greedy chains, step by step, as the engine would ask for them."""
    prompts = (example.prompt.tolist() for example in examples)
    states = [drafter.open(Context(p, len(p), Sampler(SamplingParams(), p))) for p in prompts]

    def drafts(places: Sequence[tuple[int, int]]) -> list[Sequence[Guess]]:
        hidden = np.stack([examples[i].hidden[place] for i, place in places]).astype(np.float32)
        answers: dict[DraftState, Answer] = {}
        for (index, place), row, logits in zip(places, hidden, target.project(hidden), strict=True):
            state, reply = states[index], examples[index].reply[: place + 1].tolist()
            new = reply[len(state.context.tokens) - state.context.num_prompt :]
            state.scored([tuple(new[:-1])], Output(logits[None]))
            state.context.tokens += new
            state.receive(row[None])
            state.commit()
            if not place and state.can_guess:
                state.prefill()
            answers[state] = {}
        while asks := [
            Ask(state, [tip], gamma, 1)
            for state, answer in answers.items()
            if len(tip := _tip(answer, gamma)) < gamma and tip not in answer and state.can_guess
        ]:
            for ask, answer in zip(asks, drafter.propose(asks), strict=True):
                answers[ask.state] |= {ask.paths[0]: [], **answer}
        return [one_chain([(t, 1.0) for t in _tip(each, gamma)])[()] for each in answers.values()]

    return drafts


def _tip(answer: Answer, depth: int) -> Path:
    path: Path = ()
    while len(path) < depth and answer.get(path):
        path += (answer[path][0].token,)
    return path


def compare(before: Sequence[Decoding], after: Sequence[Decoding]) -> tuple[Change, Change]:
    """The change in acceptance and in tokens per pass, by a paired bootstrap over prompts."""
    table = np.array(  # (prompts, before or after, measure, numerator or denominator)
        [
            [[[c.accepted, c.tested], [c.tokens, c.passes]] for c in pair]
            for pair in zip(before, after, strict=True)
        ]
    )

    def ratios(rows: NDArray[np.int64]) -> NDArray[np.float64]:
        totals = rows.sum(axis=0)
        return np.asarray(totals[..., 0] / np.maximum(totals[..., 1], 1))

    random, size = np.random.default_rng(0), len(table)
    samples = np.array([ratios(table[random.integers(size, size=size)]) for _ in range(RESAMPLES)])
    intervals = np.quantile(samples[:, 1] - samples[:, 0], [0.025, 0.975], axis=0)
    acceptance, tokens_per_pass = np.concatenate([ratios(table), intervals]).T.tolist()
    return Change(*acceptance), Change(*tokens_per_pass)


def round_cost(runtime: Runtime, examples: Iterable[Example], gamma: int) -> float | None:
    """The time of a round, in plain passes: drafting, checking and all else."""
    long_enough = (example for example in examples if len(example.reply) >= _SHORTEST)
    cases = []
    for number, example in enumerate(islice(long_enough, _TIMED_PROMPTS), 1):
        options = Options(max_tokens=min(_TIMED_TOKENS, len(example.reply)), temperature=0)
        cases.append(Case(number, "", runtime.prepare(example.prompt.tolist(), options)))
    if not cases:
        return None
    timed = figures.compare(*race(runtime, cases, [0, gamma]).values()).overall
    return timed.speedup and timed.tokens_per_pass and timed.tokens_per_pass / timed.speedup
