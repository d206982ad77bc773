"""`forerun tune`: distil with defaults, go on from the last run, and install the result if it wins.

A model's folder holds `draft`, which `auto` uses; `replies`; `learnt.safetensors`, which is what
the finished runs have trained; and `candidate`, while a run is under way.
"""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from forerun.analysis.bench import figures
from forerun.analysis.bench.race import Case, race_runtimes
from forerun.checkpoint.source import open_checkpoint
from forerun.digest import digest
from forerun.errors import log
from forerun.loading.start import load_rivals
from forerun.loading.tuned import DRAFT, model_folder
from forerun.requests.options import Options
from forerun.runtime import Runtime
from forerun.settings import Settings
from forerun.training import storage
from forerun.training.answering import Progress
from forerun.training.destination import OutputFolder
from forerun.training.distill import Distillation
from forerun.training.pipeline import Earlier, Fitted, fitted
from forerun.training.recipe import DistillRecipe, Tuning
from forerun.training.replies import MIN_HELD_OUT
from forerun.training.student import Student

_LEARNT = "learnt.safetensors"
_RANK, _LEARNING_RATE, _HOLDOUT = 32, 6e-4, 0.04
_RACED_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Verdict:
    folder: str  # where `auto` looks for this model's tuned draft
    installed: bool
    training_prompts: int
    steps: int
    seconds: float
    raced_prompts: int
    present_draft: str
    present_tokens_per_s: float | None  # None if the replies were too short to time
    tuned_tokens_per_s: float | None


class _Continued(Distillation):
    """Starts from what earlier runs have learnt."""

    def __init__(self, recipe: DistillRecipe, target: Settings, learnt: Path) -> None:
        super().__init__(recipe, target, rank=_RANK, hints=True)
        self.tensors, self._record = _read(learnt) if learnt.exists() else ({}, {})
        self.keys: list[str] = self._record.get("keys", [])

    def start(self, runtime: Runtime) -> Student:
        student = super().start(runtime)
        self.start_from = dict(self.identity)
        if self._record.get("start_from") == self.start_from:
            log.info("going on from the run that learnt from %d replies", len(self.keys))
            student.load_state_dict(self.tensors, strict=False)
        self.identity["after"] = digest(self.keys)
        return student

    def save(self, module: Student, folder: Path) -> None:
        learnt = {name: p.data.cpu() for name, p in module.named_parameters() if p.requires_grad}
        storage.save_tensors(save_file, learnt, folder / _LEARNT, {})
        super().save(module, folder)


def tune(tuning: Tuning, settings: Settings, options: Options, progress: Progress) -> Verdict:
    home = model_folder(open_checkpoint(settings.model))
    installed, candidate = OutputFolder(home / DRAFT), home / "candidate"
    recipe = DistillRecipe(
        **vars(tuning), out=candidate, data=home, holdout=_HOLDOUT, learning_rate=_LEARNING_RATE
    )
    method = _Continued(recipe, settings, home / _LEARNT)

    def copy(staged: Path) -> None:
        for name in result.folder.files() - {_LEARNT}:
            shutil.copyfile(candidate / name, staged / name)

    earlier = Earlier("replies", method.keys)
    with fitted(method, recipe, settings, options, progress, earlier) as result:
        present, tuned = load_rivals(result.settings, ["auto", (candidate, "lookup")])
        with present, tuned:
            timed = _race([present, tuned], result, options, progress)
        if wins := (timed.speedup or 0) > 1:
            with installed.claim():
                installed.publish(result.run, copy)
        record = {"start_from": method.start_from, "keys": result.run.keys}
        storage.save_tensors(save_file, _read(candidate / _LEARNT)[0], home / _LEARNT, record)
        result.folder.clear()
    return Verdict(
        folder=str(installed.path),
        installed=wins,
        training_prompts=len(result.training),
        steps=result.run.step,
        seconds=time.monotonic() - result.start,
        raced_prompts=timed.prompts,
        present_draft=" + ".join(drafter.describe() for drafter in present.drafters),
        present_tokens_per_s=timed.plain_tokens_per_s,
        tuned_tokens_per_s=timed.tokens_per_s,
    )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    with storage.open_tensors(path, "pt") as (file, record):
        return {name: file.get_tensor(name) for name in file.keys()}, record  # noqa: SIM118


def _race(
    rivals: Sequence[Runtime], result: Fitted, options: Options, progress: Progress
) -> figures.Figures:
    """On as many held-out prompts as there is time for. The first rival counts as "plain"."""

    def case(number: int, key: str) -> Case:
        notes = result.replies.notes(key)
        effort = notes["reasoning_effort"]
        own = replace(options, temperature=0, max_tokens=_RACED_TOKENS, reasoning_effort=effort)
        return Case(number, "", rivals[0].prepare(notes["prompt"], own))

    keys, runs, start = result.held_out, [], time.monotonic()
    with progress("races", len(keys), logged=True, seconds=result.deadline - start) as step:
        for pair in race_runtimes(rivals, starmap(case, enumerate(keys, 1))):
            runs.append(pair)
            step()
            now = time.monotonic()
            if len(runs) >= MIN_HELD_OUT and now + (now - start) / len(runs) > result.deadline:
                break
    return figures.compare(*zip(*runs, strict=True)).overall
