"""What the published drafters cost beside a target in q8, on random weights at their real sizes.

    python -m benchmarks.drafters FOLDER [--drafters NAME ...]

The models are made in FOLDER if they are not there, and take 32 GB. Random drafters are never
right, so for the cost of a round a script corrects their first three guesses: the drafter then has
four tokens to catch up with in each round, as it would with trained weights.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.random_drafters import COMMON_TOKENS, DRAFTERS, make
from forerun.analysis.bench.race import Case, Run, race
from forerun.drafters.interface import Answer, Ask
from forerun.engine.request import Options
from forerun.engine.runtime import Runtime
from forerun.engine.settings import Settings
from forerun.loading.runtime import load_runtime
from forerun.sampling.guess import Guess

GAMMA, RIGHT = 7, 3


def cases(runtime: Runtime, count: int, length: int, reply: int) -> list[Case]:
    prompts = np.random.default_rng(length).integers(COMMON_TOKENS, size=(count, length)).tolist()
    options = Options(max_tokens=reply)
    return [Case(i, "", runtime.prepare(prompt, options)) for i, prompt in enumerate(prompts, 1)]


def correct(guesses: Sequence[Guess], truth: Sequence[int]) -> None:
    """Make the first of the guesses true, and so on down."""
    if guesses and truth:
        for other in guesses:
            other.token = guesses[0].token if other.token == truth[0] else other.token
        guesses[0].token, guesses[0].confidence = truth[0], 1.0
        correct(guesses[0].children, truth[1:])


def corrected_runs(runtime: Runtime, timed: Sequence[Case]) -> list[list[Run]]:
    replies = (runtime.finish(case.request).reply for case in timed)
    texts = {tuple(r.prompt_token_ids): r.prompt_token_ids + r.token_ids for r in replies if r}
    (drafter,) = runtime.drafters

    def propose(asks: Sequence[Ask[Any]], real: Any = drafter.propose) -> list[Answer]:
        (answer,), context = real(asks), asks[0].state.context
        text = texts.get(tuple(context.tokens[: context.num_prompt]), [])
        for path, guesses in answer.items():
            correct(guesses, text[len(context.tokens) :][len(path) : RIGHT])
        return [answer]

    with patch.object(drafter, "propose", propose):
        return list(race(runtime, timed, [0, GAMMA]).values())


def spread(ratios: Sequence[float]) -> str:
    return f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def report(name: str, args: argparse.Namespace) -> None:
    target, draft = make(name, args.folder)
    settings = Settings(model=target, draft=[draft], dtype="q8", threads=args.threads)
    with load_runtime(settings) as runtime:
        print(f"{target.name} with {runtime.drafters[0].describe()}, random weights")
        # First, while the policy knows nothing of this drafter.
        plain, auto = race(runtime, cases(runtime, args.turns, 128, 96), [0, None]).values()
        whole = [
            [run.reply.stats.first_token_s + run.reply.stats.decode_s for run in runs]
            for runs in (plain, auto)
        ]
        each = ", ".join(f"{b / a:.3f}" for a, b in zip(*whole, strict=True))
        print(f"  never right, whole requests: {sum(whole[1]) / sum(whole[0]):.3f} ({each})")

        figures: dict[str, list[float]] = {}
        for a, b in zip(*corrected_runs(runtime, cases(runtime, args.turns, 512, 41)), strict=True):
            one_row, stats = a.tally.target_s / a.reply.stats.target_passes, b.reply.stats
            for label, value in {
                "one-row pass, seconds": one_row,
                "tokens a round": (stats.completion_tokens - 1) / stats.target_passes,
                "drafting, in such passes": b.tally.draft_s / b.tally.drafts / one_row,
                "whole round, in such passes": stats.decode_s / stats.target_passes / one_row,
                "time for the prompt": stats.first_token_s / a.reply.stats.first_token_s,
            }.items():
                figures.setdefault(label, []).append(value)
        for label, values in figures.items():
            print(f"  {label}: {spread(values)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=list(DRAFTERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    for name in args.drafters:
        report(name, args)


if __name__ == "__main__":
    main()
