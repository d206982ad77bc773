"""One training run: answer prompts, fit a drafter to the replies, and save it."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from forerun.backends.native.machine import default_threads
from forerun.backends.select import QUANTIZED
from forerun.backends.torch.device import find_device, safe_attention, within_memory
from forerun.checkpoint.source import open_checkpoint
from forerun.digest import digest
from forerun.errors import ForerunError, log
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import read_prompts
from forerun.runtime import Runtime
from forerun.settings import Settings
from forerun.training.answering import Progress
from forerun.training.collecting import Given, Invented, source_name
from forerun.training.destination import OutputFolder, Run
from forerun.training.evaluation import Replayer
from forerun.training.optimise import fit, make_batches
from forerun.training.recipe import INVENTING_MINUTES, Recipe
from forerun.training.replies import Replies, split

# The shares of the time budget by which these must end. The rest is for saving and measuring,
# which are never cut short. Nor are loading and the replies that have started.
_ANSWERING_ENDS = {False: 0.5, True: 0.6}  # by whether it invents the prompts too
_TRAINING_ENDS = 0.92
_TRAINING_AT_LEAST = 0.25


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


class Fitted(NamedTuple):
    run: Run
    settings: Settings  # of the target
    replies: Replies
    training: list[str]
    held_out: list[str]
    start: float  # on the monotonic clock, as if the run had never been stopped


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


@contextmanager
def fitted(
    method: Method,
    recipe: Recipe,
    settings: Settings,
    options: Options,
    progress: Progress,
) -> Iterator[Fitted]:
    """Train a drafter, or resume that, and keep other runs from its folder while it is judged."""
    invents = recipe.prompts is None
    if recipe.language and not invents:
        raise ForerunError("--language is for invented prompts; leave out that or --prompts")
    minutes = recipe.minutes or (INVENTING_MINUTES if invents else None)
    start, budget = time.monotonic(), 60 * (minutes or inf)
    device, settings = _choose_devices(settings)
    folder = OutputFolder(recipe.out)
    prompts = read_prompts(recipe.prompts) if recipe.prompts else []
    torch.set_num_threads(settings.threads or default_threads())

    with folder.claim():
        # These prompts never come again, and would push others off the disk.
        plain = replace(settings, draft=("none",), gamma="auto")
        with load_runtime(plain, use_disk=False) as runtime:
            if not runtime.target.info.rollback:
                raise ForerunError(f"{settings.model} cannot be rolled back, as drafting needs")
            name = source_name(runtime, options)
            if invents:  # every reply in that folder is used
                asked = recipe.language, options.system, options.raw, options.reasoning_effort
                name = f"invented-{digest([name, *asked, options.template_args])}"
            replies = Replies(recipe.data / name)
            source = (
                Invented(runtime, options, recipe.language, replies)
                if invents
                else Given(runtime, options, prompts, replies)
            )
            module = method.start(runtime)
            identity = method.identity | {
                "target": name,
                "prompts": source.identity,
                "holdout": recipe.holdout,
                "epochs": recipe.epochs,
                "learning_rate": recipe.learning_rate,
            }
            if run := folder.earlier_run(identity, minutes):
                start -= run.seconds
                run = replace(run, keys=source.restore(run.keys, progress))
            else:
                start -= source.seconds
                keys = source.collect(start + _ANSWERING_ENDS[invents] * budget, progress)
                run = Run(identity, keys, minutes)
        del runtime, source
        gc.collect()  # the target's memory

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
        yield Fitted(run, settings, replies, training, held_out, start)


def _batches(method: Method, replies: Replies, keys: Sequence[str], epochs: int) -> list[list[str]]:
    sizes = {key: size for key in keys if (size := method.batch_size(*replies.lengths(key)))}
    if not sizes:
        raise ForerunError(
            "there is nothing to learn: every reply ends at once, or starts past the draft's "
            "context; check the prompts and --max-tokens"
        )
    return make_batches(sizes, epochs)
