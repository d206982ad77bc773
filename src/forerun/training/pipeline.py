"""One training run: answer the prompts, fit, save, and measure on the held-out replies."""

import gc
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from forerun.backends.native.machine import default_threads
from forerun.backends.select import QUANTIZED
from forerun.backends.torch.attention import safe_attention
from forerun.checkpoint.folder import FolderCheckpoint
from forerun.checkpoint.interface import fingerprint
from forerun.checkpoint.source import open_checkpoint
from forerun.digest import digest
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import read_prompts
from forerun.runtime import Runtime
from forerun.settings import Settings
from forerun.training.answering import answer, prepare
from forerun.training.destination import OutputFolder, Run
from forerun.training.evaluation import Change, Counts, compare, replay
from forerun.training.method import Method
from forerun.training.optimise import fit, has_bf16, make_batches
from forerun.training.progress import Progress
from forerun.training.recipe import TrainingConfig
from forerun.training.replies import Replies, split
from forerun.training.timing import round_cost

DEFAULT_GAMMA = 5
# The shares of the time budget by which these must end. The rest is for saving and measuring.
_ANSWERING_ENDS = 0.5
_TRAINING_ENDS = 0.92
_TRAINING_AT_LEAST = 0.25
_REPLAYED_TOGETHER = 16

_log = logging.getLogger("forerun")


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


def training_device(name: str | None) -> torch.device:
    """The device of that name, or else a GPU if there is one."""
    if name is None:
        gpu = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return gpu or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):  # torch raises each for some device
        raise ForerunError(f"torch cannot use the device {name!r}; leave --device out") from None


def on_best_device(settings: Settings) -> Settings:
    """Let the target answer on a GPU too, unless the settings ask for the native back end."""
    device = training_device(settings.device)
    native = settings.backend == "native" or settings.dtype in QUANTIZED
    if settings.device is not None or device.type == "cpu" or native:
        return settings
    if not isinstance(open_checkpoint(settings.model), FolderCheckpoint):  # torch runs no other
        return settings
    return replace(settings, device=str(device))


def training_seconds(budget: float, spent: float, done: float) -> float:
    """A slow batch of replies can use up a small budget, and training must still get its turn."""
    return max(_TRAINING_ENDS * budget - spent, _TRAINING_AT_LEAST * budget * (1 - done))


def train(method: Method, settings: Settings, options: Options, config: TrainingConfig) -> Report:
    start = time.monotonic()
    gamma = settings.gamma if isinstance(settings.gamma, int) else DEFAULT_GAMMA
    if gamma == 0:
        raise ForerunError(
            "--gamma 0 drafts nothing, so it cannot measure a drafter; use 1 or more"
        )
    device = training_device(settings.device)
    folder, prompts = OutputFolder(config.out), read_prompts(config.prompts)
    torch.set_num_threads(settings.threads or default_threads())

    with folder.claim():
        with load_runtime(replace(settings, draft=("none",), gamma="auto")) as runtime:
            if not runtime.target.info.rollback:
                raise ForerunError(
                    f"{settings.model} cannot be rolled back, so no drafter can serve it"
                )
            requests = prepare(runtime, prompts, options)
            module = method.start(runtime)
            replies = Replies(config.data / _source_name(runtime, options))
            recipe = method.recipe | {
                "target": replies.folder.name,
                "prompts": digest(sorted(requests)),
                "holdout": config.holdout,
                "epochs": config.epochs,
                "learning_rate": config.learning_rate,
            }
            run = _earlier_run(folder, recipe, config)
            replies.discard_damaged(requests)
            if run is None:
                keys = answer(runtime, requests, replies, start + _ANSWERING_ENDS * config.seconds)
                run = Run(recipe, keys, config.minutes)
            elif lost := {key: requests[key] for key in run.keys if key not in replies}:
                answer(runtime, lost, replies, float("inf"))
        del runtime
        gc.collect()  # the target's memory

        start -= run.seconds
        training, held_out = split(run.keys, config.holdout)
        if run.done < 1:
            batches = _batches(method, replies, training, config.epochs)
            _log.info(
                "training on %d replies, with %d held out: up to %d steps on %s in %s",
                *(len(training), len(held_out), len(batches), device),
                "bf16" if has_bf16(device) else "f32",
            )
            spent = time.monotonic() - start
            try:
                with safe_attention(device):
                    run = fit(
                        *(module, replies, batches, replace(run, seconds=spent), config),
                        device=device,
                        checkpoint=folder.checkpoint,
                        seconds=training_seconds(config.seconds, spent, run.done),
                    )
            except torch.OutOfMemoryError:
                raise ForerunError(
                    f"{device} ran out of memory; use shorter prompts, or --device cpu"
                ) from None
            folder.publish(run, lambda staged: method.save(module, staged))
            _log.info("saved %s", config.out)
        module.to("meta")  # frees its memory
        before, after = _measure(method, config.out, replies, held_out, gamma)
        drafting = replace(settings, draft=(config.out,), gamma=gamma)
        cost = round_cost(drafting, (replies.read(key) for key in held_out))

    acceptance, tokens_per_pass = compare(before, after)
    return Report(
        out=str(config.out),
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


def _earlier_run(
    folder: OutputFolder, recipe: dict[str, object], config: TrainingConfig
) -> Run | None:
    if run := folder.unfinished(recipe):
        _log.info("resuming after step %d", run.step)
        return replace(run, minutes=config.minutes)
    run = folder.finished()
    if run is not None and (run.recipe, run.minutes) == (recipe, config.minutes):
        _log.info("%s already holds the result of this command", config.out)
        return run
    if run is not None:
        _log.info("the drafter in %s will be replaced when this run ends", config.out)
    return None


def _batches(method: Method, replies: Replies, keys: Sequence[str], epochs: int) -> list[list[str]]:
    sizes = {key: size for key in keys if (size := method.batch_size(*replies.lengths(key)))}
    if not sizes:
        raise ForerunError(
            "there is nothing to learn: every reply ends at once, or starts past the draft's "
            "context; check the prompts and --max-tokens"
        )
    return make_batches(sizes, epochs)


def _measure(
    method: Method, folder: Path, replies: Replies, keys: Sequence[str], gamma: int
) -> tuple[list[Counts], list[Counts]]:
    untrained, trained = method.replayers(folder, gamma)
    before: list[Counts] = []
    after: list[Counts] = []
    progress = Progress("measuring")
    for first in range(0, len(keys), _REPLAYED_TOGETHER):
        examples = [replies.read(key) for key in keys[first : first + _REPLAYED_TOGETHER]]
        before += replay(examples, untrained(examples))
        after += replay(examples, trained(examples))
        progress.update(len(after) / len(keys), f"{len(after)} replies")
    return before, after
