"""`forerun tune`: fit the draft to a model, for `auto` to use."""

from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli import console
from forerun.cli.flags import AsJson, Without, with_flags
from forerun.cli.progress import progress
from forerun.cli.train import Replies, Target, check_torch
from forerun.requests.options import Options
from forerun.training.recipe import Tuning

if TYPE_CHECKING:
    from forerun.training.tune import Verdict

_Model = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help="As for --model.", show_default=False)
]
_DEFAULTS = Options(max_tokens=320)


@with_flags
def command(
    tuning: Tuning,
    settings: Annotated[Target, Without("gamma")],
    options: Replies = _DEFAULTS,
    name: _Model = None,
    as_json: AsJson = False,
) -> None:
    """Have a model write, fit its draft to that, and use the result from now on if it is faster.

    After a stop, repeat the command to resume it. After it has ended, repeat it to go on with more
    replies.
    """
    check_torch()
    from forerun.training.tune import tune

    verdict = tune(tuning, replace(settings, model=name or settings.model), options, progress)
    if as_json:
        console.print_json(verdict)
    else:
        _print(verdict)


def _print(verdict: "Verdict") -> None:
    console.write(
        f"Trained on {verdict.training_prompts} replies: {verdict.steps} steps, "
        f"{timedelta(seconds=round(verdict.seconds))} in all.\n"
    )
    present, tuned = verdict.present_tokens_per_s, verdict.tuned_tokens_per_s
    if present and tuned:
        console.write(
            f"On {verdict.raced_prompts} held-out prompts, greedy:\n"
            f"{present:8.1f} tokens/s with {verdict.present_draft}\n"
            f"{tuned:8.1f} tokens/s with the new draft, {tuned / present:.2f} times as fast\n"
        )
    else:
        console.write("The held-out replies are too short to time.\n")
    if verdict.installed:
        console.write(f"This model will use it from now on. It is in {verdict.folder}\n")
    else:
        console.write("It was not installed. Another run will go on from this one.\n")
