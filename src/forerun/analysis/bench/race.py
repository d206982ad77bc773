"""Races ways of decoding against each other on one runtime."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from forerun.engine.results import Reply, Tally
from forerun.errors import ContextError, ForerunError, RequestError, log
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt
from forerun.requests.request import Request
from forerun.runtime import Runtime

_WARM_UP_TOKENS = 16
_Rival = TypeVar("_Rival")


@dataclass(frozen=True)
class Case:
    number: int  # the prompt's place in its list, from 1
    task: str
    request: Request


@dataclass(frozen=True)
class Run:
    case: Case
    reply: Reply
    tally: Tally


def prepare_cases(runtime: Runtime, prompts: Sequence[TaskPrompt], options: Options) -> list[Case]:
    """Check every prompt before any is run. Those too long for the model are left out."""
    cases, too_long = [], []
    for number, item in enumerate(prompts, 1):
        try:
            cases.append(Case(number, item.task, runtime.prepare(item.prompt, options)))
        except ContextError:
            too_long.append(number)
        except RequestError as error:
            if error.field not in (None, "prompt", "messages"):
                raise  # an option is at fault, whatever the prompt
            raise ForerunError(f"prompt {number}: {error}") from error
    if not cases:
        raise ForerunError(
            f"no prompt fits the context of {runtime.context} tokens; give shorter ones"
        )
    if too_long:
        message = "left out the prompts that fill the context of %d tokens, %d in all: %s"
        log.warning(message, runtime.context, len(too_long), reprlib.repr(too_long))
    return cases


def turns(cases: Sequence[Case], rivals: Sequence[_Rival]) -> Iterator[tuple[Case, _Rival]]:
    """Case by case, with each rival first in turn, so that the machine's drift falls on all."""
    for index, case in enumerate(cases):
        lead = index % len(rivals)
        yield from ((case, rival) for rival in [*rivals[lead:], *rivals[:lead]])


def race(
    runtime: Runtime,
    cases: Sequence[Case],
    gammas: Sequence[int | None],
    on_run: Callable[[], None] = lambda: None,
) -> dict[int | None, list[Run]]:
    """Run each case once at each draft length: 0 is plain, None the engine's own choice."""
    first = cases[0].request
    warm_up = replace(
        first,
        prompt_ids=first.prompt_ids[-_WARM_UP_TOKENS:],
        max_tokens=min(first.max_tokens, _WARM_UP_TOKENS),
    )
    runtime.forget()
    runtime.finish(warm_up)
    runs: dict[int | None, list[Run]] = {gamma: [] for gamma in gammas}
    for case, gamma in turns(cases, gammas):
        runtime.forget()  # or this run would replay the last one's prefix and reply
        ending = runtime.finish(replace(case.request, gamma=gamma))
        runs[gamma].append(Run(case, ending.reply, ending.tally))
        on_run()
    return runs
