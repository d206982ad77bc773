"""`forerun train`: make a drafter, and measure it on the held-out replies."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.training.answering import Progress
from forerun.training.evaluation import Change, Decoding, Replayer, compare, replay, round_cost
from forerun.training.pipeline import Method, fitted
from forerun.training.recipe import Recipe
from forerun.training.replies import Replies

DEFAULT_GAMMA = 5
_REPLAYED_TOGETHER = 16


@dataclass(frozen=True, kw_only=True)
class Report:
    out: str
    training_prompts: int
    held_out_prompts: int
    held_out_tokens: int
    steps: int
    seconds: float
    gamma: int
    acceptance: Change
    tokens_per_pass: Change
    round_cost: float | None  # in plain passes; None if the replies were too short to time
    speedup: float | None  # to expect over plain decoding


def train(
    method: Method, recipe: Recipe, settings: Settings, options: Options, progress: Progress
) -> Report:
    gamma = settings.gamma if isinstance(settings.gamma, int) else DEFAULT_GAMMA
    if gamma == 0:
        raise ForerunError("--gamma 0 drafts nothing, so it cannot measure a drafter; raise it")
    with (
        fitted(method, recipe, settings, options, progress) as result,
        load_runtime(replace(result.settings, draft=(recipe.out,), gamma=gamma)) as runtime,
    ):
        replies, held_out = result.replies, result.held_out
        replayers = method.replayers(runtime, recipe.out, gamma)
        before, after = (_replay(each, replies, held_out, progress) for each in replayers)
        cost = round_cost(runtime, map(replies.read, held_out), gamma)

    acceptance, tokens_per_pass = compare(before, after)
    return Report(
        out=str(recipe.out),
        training_prompts=len(result.training),
        held_out_prompts=len(held_out),
        held_out_tokens=sum(count.tokens for count in after),
        steps=result.run.step,
        seconds=time.monotonic() - result.start,
        gamma=gamma,
        acceptance=acceptance,
        tokens_per_pass=tokens_per_pass,
        round_cost=cost,
        speedup=tokens_per_pass.after / cost if cost else None,
    )


def _replay(
    replayer: Replayer, replies: Replies, keys: Sequence[str], progress: Progress
) -> list[Decoding]:
    counts: list[Decoding] = []
    firsts = range(0, len(keys), _REPLAYED_TOGETHER)
    with progress("batches of held-out replies", len(firsts), logged=True) as step:
        for first in firsts:
            examples = [replies.read(key) for key in keys[first : first + _REPLAYED_TOGETHER]]
            counts += replay(examples, replayer(examples))
            step()
    return counts
