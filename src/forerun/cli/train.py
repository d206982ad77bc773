"""`forerun train`: make a drafter from your own prompts."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli import console
from forerun.cli.flags import Without, with_flags
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.settings import Settings
from forerun.training.progress import clock
from forerun.training.recipe import TrainingConfig

if TYPE_CHECKING:
    from forerun.training.pipeline import Report

app = typer.Typer(help="Distil a draft model, or train Medusa heads.", no_args_is_help=True)

_DATA = Path("forerun-replies")
_OPTIONS = Options(max_tokens=256)

Prompts = Annotated[
    Path, typer.Option(metavar="FILE", help="Prompts like the ones to be served, as for bench.")
]
Out = Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the drafter.")]
Data = Annotated[
    Path, typer.Option(metavar="FOLDER", help="Where the target's replies are kept for reuse.")
]
Minutes = Annotated[
    float | None, typer.Option(metavar="M", help="A time budget for the whole command.")
]
Epochs = Annotated[int, typer.Option(metavar="N", help="The most passes over the replies.")]
LearningRate = Annotated[float, typer.Option(metavar="RATE", help="The peak learning rate.")]
Holdout = Annotated[
    float, typer.Option(metavar="SHARE", help="The share of prompts kept for the report.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")]
# The replies are greedy and unprocessed.
ReplyOptions = Annotated[Options, Without(*SAMPLING_OPTIONS, "stop")]


@app.command()
@with_flags
def distill(
    prompts: Prompts,
    out: Out,
    settings: Settings,
    draft: Annotated[
        str,
        typer.Option(
            metavar="auto|ID|FOLDER",
            help="The small model to start from. auto is the target's small sibling.",
        ),
    ] = "auto",
    draft_dtype: Annotated[
        str,
        typer.Option(metavar="DTYPE", help="The draft's dtype in the report. auto is its own."),
    ] = "auto",
    loss: Annotated[
        str, typer.Option(metavar="kl|tv", help="KL divergence or total variation.")
    ] = "kl",
    minutes: Minutes = None,
    epochs: Epochs = 2,
    learning_rate: LearningRate = 1e-4,
    holdout: Holdout = TrainingConfig.holdout,
    data: Data = _DATA,
    options: ReplyOptions = _OPTIONS,
    as_json: AsJson = False,
) -> None:
    """Fit a small draft model to the target's distributions."""
    config = TrainingConfig(
        prompts=prompts,
        out=out,
        data=data,
        epochs=epochs,
        learning_rate=learning_rate,
        minutes=minutes,
        holdout=holdout,
    )
    _check_start(out, settings.model, draft)
    from forerun.training.distill import Distillation
    from forerun.training.pipeline import on_best_device, train

    settings = on_best_device(replace(settings, draft_dtype=draft_dtype))
    method = Distillation(settings, None if draft == "auto" else draft, loss)
    _print(train(method, settings, options, config), as_json)


@app.command()
@with_flags
def medusa(
    prompts: Prompts,
    out: Out,
    settings: Annotated[Settings, Without("draft", "draft_dtype")],
    heads: Annotated[int, typer.Option(metavar="N", help="How many tokens ahead to guess.")] = 3,
    minutes: Minutes = None,
    epochs: Epochs = 6,
    learning_rate: LearningRate = 2e-3,
    holdout: Holdout = TrainingConfig.holdout,
    data: Data = _DATA,
    options: ReplyOptions = _OPTIONS,
    as_json: AsJson = False,
) -> None:
    """Fit Medusa heads on the frozen target's last hidden state."""
    config = TrainingConfig(
        prompts=prompts,
        out=out,
        data=data,
        epochs=epochs,
        learning_rate=learning_rate,
        minutes=minutes,
        holdout=holdout,
    )
    _check_start(out, settings.model)
    from forerun.training.heads import HeadTraining
    from forerun.training.pipeline import on_best_device, train

    settings = on_best_device(settings)
    _print(train(HeadTraining(settings, heads), settings, options, config), as_json)


def _check_start(out: Path, *models: str) -> None:
    from forerun.backends.select import has_torch

    if not has_torch():
        raise ForerunError(
            'training needs the torch extra; run `pip install ".[torch]"` in the checkout'
        )
    for model in models:
        path = os.path.expanduser(model)
        if out.exists() and os.path.exists(path) and out.samefile(path):
            raise ForerunError(f"{out} is a model that this run reads; give --out a new folder")


def _print(report: "Report", as_json: bool) -> None:
    if as_json:
        console.print_json(report)
        return
    rows = [
        (
            name,
            f"{change.before:.3f}",
            f"{change.after:.3f}",
            f"{change.after - change.before:+.3f}",
            f"{change.low:+.3f} to {change.high:+.3f}",
        )
        for name, change in (
            ("acceptance", report.acceptance),
            ("tokens per pass", report.tokens_per_pass),
        )
    ]
    console.write(
        f"Trained on {report.training_prompts} prompts: {report.steps} steps, "
        f"{clock(report.seconds)} in all.\n"
        f"Held out: {report.held_out_prompts} prompts, {report.held_out_tokens} tokens, greedy, "
        f"{report.gamma} guesses a pass.\n\n"
    )
    console.print_table(None, ("", "before", "after", "change", "95% interval"), rows)
    if report.speedup is None:
        console.write("The held-out replies are too short to tell what speed to expect.\n")
    else:
        console.write(
            f"Expect {report.speedup:.2f} times plain speed on such prompts: on this machine, "
            f"drafting and checking {report.gamma} guesses takes {report.round_cost:.2f} plain "
            "passes.\n"
        )
    console.write(f"Use it with --draft {shlex.quote(str(Path(report.out).resolve()))}\n")
