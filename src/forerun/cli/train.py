"""`forerun train`: make a drafter from prompts, your own or invented ones."""

import os
import shlex
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.backends.select import has_torch
from forerun.cli import console
from forerun.cli.flags import AsJson, Without, with_flags
from forerun.cli.progress import progress
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.settings import Settings
from forerun.training.recipe import DistillRecipe, MedusaRecipe

if TYPE_CHECKING:
    from forerun.training.report import Report

app = typer.Typer(help="Distil a draft model, or train Medusa heads.", no_args_is_help=True)

_Target = Annotated[Settings, Without("draft")]
_Replies = Annotated[Options, Without(*SAMPLING_OPTIONS, "stop")]  # they are greedy and unprocessed
_DEFAULTS = Options(max_tokens=256)
_CHANGE = {
    "": "{name}",
    "before": "{before:.3f}",
    "after": "{after:.3f}",
    "95% interval of the change": "{low:+.3f} to {high:+.3f}",
}


@app.command()
@with_flags
def distill(
    recipe: DistillRecipe, settings: _Target, options: _Replies = _DEFAULTS, as_json: AsJson = False
) -> None:
    """Fit a small draft model to the target's distributions.

    It takes a GPU if there is one. --gamma and --draft-dtype are for the report, where auto means
    5 guesses a pass and the draft's own dtype.
    """
    _check_start(recipe.out, settings.model, recipe.draft)
    from forerun.training.distill import Distillation
    from forerun.training.report import train

    method = Distillation(recipe, settings)
    _print(train(method, recipe, settings, options, progress), as_json)


@app.command()
@with_flags
def medusa(
    recipe: MedusaRecipe,
    settings: Annotated[_Target, Without("draft_dtype")],
    options: _Replies = _DEFAULTS,
    as_json: AsJson = False,
) -> None:
    """Fit Medusa heads on the frozen target's last hidden state.

    It takes a GPU if there is one. --gamma is for the report, where auto means 5 guesses a pass.
    """
    _check_start(recipe.out, settings.model)
    from forerun.training.heads import HeadTraining
    from forerun.training.report import train

    _print(train(HeadTraining(recipe.heads), recipe, settings, options, progress), as_json)


def _check_start(out: Path, *models: str) -> None:
    if not has_torch():
        raise ForerunError(
            'training needs the torch extra; run `pip install ".[torch]"` in the checkout'
        )
    for path in map(os.path.expanduser, models):
        if out.exists() and os.path.exists(path) and out.samefile(path):
            raise ForerunError(f"{out} is a model that this run reads; give --out a new folder")


def _print(report: "Report", as_json: bool) -> None:
    if as_json:
        console.print_json(report)
        return
    console.write(
        f"Trained on {report.training_prompts} prompts: {report.steps} steps, "
        f"{timedelta(seconds=round(report.seconds))} in all.\n"
        f"Held out: {report.held_out_prompts} prompts, {report.held_out_tokens} tokens, greedy, "
        f"{report.gamma} guesses a pass.\n\n"
    )
    changes = {"acceptance": report.acceptance, "tokens per pass": report.tokens_per_pass}
    console.print_figures(None, _CHANGE, ({"name": name, **vars(c)} for name, c in changes.items()))
    if report.speedup is None:
        console.write("The held-out replies are too short to tell what speed to expect.\n")
    else:
        console.write(
            f"Expect {report.speedup:.2f} times plain speed on such prompts: on this machine, "
            f"drafting and checking {report.gamma} guesses takes {report.round_cost:.2f} plain "
            "passes.\n"
        )
    flag = f"--draft {shlex.quote(str(Path(report.out).resolve()))}"
    if report.tokens_per_pass.after < report.tokens_per_pass.before:
        console.write(f"It guesses worse than before. Run forerun bench before you use {flag}\n")
    else:
        console.write(f"Use it with {flag}\n")
