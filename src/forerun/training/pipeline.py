"""One training run: answer the prompts, fit, save, and measure on the held-out replies."""

import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Protocol

import torch

from forerun.backends.native.machine import default_threads
from forerun.backends.select import QUANTIZED
from forerun.backends.torch.device import find_device, safe_attention, within_memory
from forerun.checkpoint.interface import fingerprint
from forerun.checkpoint.source import open_checkpoint
from forerun.digest import digest
from forerun.errors import ForerunError, log
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import read_prompts
from forerun.runtime import Runtime
from forerun.settings import Settings
from forerun.training.answering import Progress, answer, prepare
from forerun.training.destination import OutputFolder, Run
from forerun.training.evaluation import Change, Decoding, Replayer, compare, replay, round_cost
from forerun.training.optimise import fit, make_batches
from forerun.training.recipe import Recipe
from forerun.training.replies import Replies, split

DEFAULT_GAMMA = 5
# The shares of the time budget by which these must end. The rest is for saving and measuring,
# which are never cut short. Nor are loading and the replies that have started.
_ANSWERING_ENDS = 0.5
_TRAINING_ENDS = 0.92
_TRAINING_AT_LEAST = 0.25
_REPLAYED_TOGETHER = 16


class Method(Protocol):
    """A way to train a drafter."""

    identity: dict[str, Any]  # its name and choices, as JSON data. Read after `start`

    def start(self, runtime: Runtime) -> torch.nn.Module:
        """The untrained module. Keeps nothing of `runtime`, whose memory training may need.

        Called on (examples, step number), the module returns the loss. It takes any randomness
        from the step number, so that a resumed run repeats an unbroken one.
        """

    def batch_size(self, num_prompt: int, num_reply: int) -> float:
        """The share of a batch that such an example fills; 0 if it has nothing to teach."""

    def save(self, module: Any, folder: Path) -> None:
        """Write the trained module as a drafter."""

    def replayers(self, runtime: Runtime, folder: Path, gamma: int) -> Iterator[Replayer]:
        """The drafter before training, then the one in `folder`, which `runtime` has loaded."""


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


def _choose_devices(settings: Settings) -> tuple[torch.device, Settings]:
    """Where to train, and the settings of the target. Both take a GPU unasked, if they can."""
    if settings.device is not None:
        return find_device(settings.device), settings
    gpu = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if gpu is None:
        return torch.device("cpu"), settings
    native = settings.backend == "native" or settings.dtype in QUANTIZED
    if native or open_checkpoint(settings.model).is_gguf:
        return gpu, settings
    return gpu, replace(settings, device=str(gpu))


def training_seconds(budget: float, spent: float, done: float) -> float:
    """A slow batch of replies can use up a small budget, and training must still get its turn."""
    return max(_TRAINING_ENDS * budget - spent, _TRAINING_AT_LEAST * budget * (1 - done))


def train(
    method: Method, recipe: Recipe, settings: Settings, options: Options, progress: Progress
) -> Report:
    start, budget = time.monotonic(), 60 * (recipe.minutes or inf)
    gamma = settings.gamma if isinstance(settings.gamma, int) else DEFAULT_GAMMA
    if gamma == 0:
        raise ForerunError("--gamma 0 drafts nothing, so it cannot measure a drafter; raise it")
    device, settings = _choose_devices(settings)
    folder, prompts = OutputFolder(recipe.out), read_prompts(recipe.prompts)
    torch.set_num_threads(settings.threads or default_threads())

    with folder.claim():
        with load_runtime(replace(settings, draft=("none",), gamma="auto")) as runtime:
            if not runtime.target.info.rollback:
                raise ForerunError(f"{settings.model} cannot be rolled back, as drafting needs")
            requests = prepare(runtime, prompts, options)
            module = method.start(runtime)
            replies = Replies(recipe.data / _source_name(runtime, options))
            identity = method.identity | {
                "target": replies.folder.name,
                "prompts": digest(sorted(requests)),
                "holdout": recipe.holdout,
                "epochs": recipe.epochs,
                "learning_rate": recipe.learning_rate,
            }
            run = folder.earlier_run(identity, recipe.minutes)
            replies.discard_damaged(requests)
            if run is None:
                answer(runtime, requests, replies, start + _ANSWERING_ENDS * budget, progress)
                run = Run(identity, [key for key in requests if key in replies], recipe.minutes)
            else:  # some of its replies may have been lost
                answer(runtime, {key: requests[key] for key in run.keys}, replies, inf, progress)
        del runtime
        gc.collect()  # the target's memory

        start -= run.seconds
        training, held_out = split(run.keys, recipe.holdout)
        if run.done < 1:
            batches = _batches(method, replies, training, recipe.epochs)
            run = replace(run, seconds=time.monotonic() - start)
            seconds = training_seconds(budget, run.seconds, run.done)
            bar = progress("steps", len(batches), done=run.step, logged=True, seconds=seconds)
            with safe_attention(device), bar as step:
                work = partial(
                    fit, module, replies, batches, run, device, folder.checkpoint, seconds, step
                )
                run = within_memory(work, "use shorter prompts, a smaller model or --device cpu")
            folder.publish(run, lambda staged: method.save(module, staged))
            log.info("saved %s", recipe.out)
        module.to("meta")  # frees its memory

        with load_runtime(replace(settings, draft=(recipe.out,), gamma=gamma)) as runtime:
            replayers = method.replayers(runtime, recipe.out, gamma)
            before, after = (_replay(each, replies, held_out, progress) for each in replayers)
            cost = round_cost(runtime, map(replies.read, held_out), gamma)

    acceptance, tokens_per_pass = compare(before, after)
    return Report(
        out=str(recipe.out),
        training_prompts=len(training),
        held_out_prompts=len(held_out),
        held_out_tokens=sum(count.tokens for count in after),
        steps=run.step,
        seconds=time.monotonic() - start,
        gamma=gamma,
        acceptance=acceptance,
        tokens_per_pass=tokens_per_pass,
        round_cost=cost,
        speedup=tokens_per_pass.after / cost if cost else None,
    )


def _source_name(runtime: Runtime, options: Options) -> str:
    """Names all that a reply depends on, apart from its prompt."""
    checkpoint = open_checkpoint(runtime.settings.model)
    weights, eos_ids = fingerprint(checkpoint), sorted(checkpoint.eos_ids)
    dtype = runtime.target.info.dtype
    return digest([weights, dtype, eos_ids, options.max_tokens, runtime.settings.context])


def _batches(method: Method, replies: Replies, keys: Sequence[str], epochs: int) -> list[list[str]]:
    sizes = {key: size for key in keys if (size := method.batch_size(*replies.lengths(key)))}
    if not sizes:
        raise ForerunError(
            "there is nothing to learn: every reply ends at once, or starts past the draft's "
            "context; check the prompts and --max-tokens"
        )
    return make_batches(sizes, epochs)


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
