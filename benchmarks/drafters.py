"""What the published drafters cost beside a target in q8, on random weights at their real sizes.

    python -m benchmarks.drafters FOLDER [--drafters NAME ...]

The models are made in FOLDER if they are not there, and take 32 GB. Random drafters are never
right, so for the cost of a round a script corrects their first three guesses: the drafter then has
four tokens to catch up with in each round, as it would with trained weights. Last, it times
what a drafter that is never right costs a small real model.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.random_drafters import COMMON_TOKENS, DRAFTERS, make, make_for
from forerun.analysis.bench.prompts import BUILT_IN
from forerun.analysis.bench.race import Case, Run, prepare_cases, race
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.interface import Answer, Ask
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.runtime import Runtime
from forerun.sampling.guess import Guess
from forerun.settings import Settings

GAMMA, RIGHT = 7, 3
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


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


def prompt_seconds(run: Run) -> float:
    """A drafter reads the last of the prompt after the first token, so that time counts too."""
    return whole_seconds(run) - run.tally.target_s - run.tally.draft_s


def whole_seconds(run: Run) -> float:
    return run.reply.stats.first_token_s + run.reply.stats.decode_s


def report_costs(name: str, args: argparse.Namespace) -> None:
    target, draft = make(name, args.folder)
    settings = Settings(model=target, draft=[draft], dtype="q8", threads=args.threads)
    figures: dict[str, list[float]] = defaultdict(list)
    with load_runtime(settings) as runtime:
        print(f"{target.name} with {runtime.drafters[0].describe()}, random weights")
        for a, b in zip(*corrected_runs(runtime, cases(runtime, args.turns, 64, 33)), strict=True):
            one_row, stats = a.tally.target_s / a.reply.stats.target_passes, b.reply.stats
            figures["one-row pass, seconds"].append(one_row)
            figures["tokens a round"].append((stats.completion_tokens - 1) / stats.target_passes)
            rounds = b.tally.draft_steps / GAMMA or b.tally.drafts  # the last has fewer steps
            figures["drafting, in such passes"].append(b.tally.draft_s / rounds / one_row)
            figures["whole round"].append(stats.decode_s / stats.target_passes / one_row)
        plain, drafted = race(runtime, cases(runtime, 3 * args.turns, 192, 3), [0, GAMMA]).values()
    for a, b in zip(plain, drafted, strict=True):
        figures["a prompt, beside none"].append(prompt_seconds(b) / prompt_seconds(a))
    for label, values in figures.items():
        print(f"  {label}: {spread(values)}", flush=True)


def report_useless(name: str, args: argparse.Namespace) -> None:
    """A real target, and from a start at which the policy knows nothing of the drafter."""
    draft = make_for(open_checkpoint(SMALL_MODEL).config, name, args.folder / f"{name}-small")
    settings = Settings(model=SMALL_MODEL, draft=[draft], dtype="q8", threads=args.threads)
    for label in ("the built-in prompts", "1,500-token prompts and 16-token replies"):
        with load_runtime(settings) as runtime:
            timed = prepare_cases(runtime, BUILT_IN, Options(max_tokens=128))
            timed = timed if "built-in" in label else cases(runtime, args.turns, 1500, 16)
            runs = race(runtime, timed, [0, None]).values()
        plain, auto = (sum(map(whole_seconds, each)) for each in runs)
        print(f"SmolLM2-360M with a random {name}, {label}: {plain / auto:.3f} of plain speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=list(DRAFTERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    for name in args.drafters:
        report_costs(name, args)
    for name in (name for name in args.drafters if name in ("DSpark", "EAGLE-3")):
        report_useless(name, args)


if __name__ == "__main__":
    main()
