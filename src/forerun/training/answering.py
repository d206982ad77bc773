"""The data step: the target answers prompts through the batched engine, and may invent them."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from forerun.analysis.bench.race import prepare_cases
from forerun.engine.results import Ending
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt
from forerun.requests.request import Request
from forerun.runtime import Runtime
from forerun.training.replies import Example, Replies, prompt_key

# The command's reporter. Given a label and a number of steps, it yields what to call after each.
Progress = Callable[..., AbstractContextManager[Callable[..., None]]]

MIN_PROMPTS = 10
TOP_K = 20
_F16_MAX = float(np.finfo(np.float16).max)


class Question(NamedTuple):
    request: Request
    shared: int | None = None  # if it was invented, the tokens that all such prompts start with

    @property
    def key(self) -> str:
        return prompt_key(self.request.prompt_ids)


class Turn(NamedTuple):
    """A request whose reply is the text of a question."""

    request: Request
    question: Callable[[str], Question | None]


def recorded(options: Options) -> Options:
    """For greedy replies with the target's likeliest tokens."""
    return replace(options, temperature=0.0, repetition_penalty=1.0, logprobs=TOP_K)


def prepare(
    runtime: Runtime, prompts: Sequence[TaskPrompt], options: Options
) -> dict[str, Question]:
    """The distinct prompts that fit the context, by key."""
    questions = (Question(c.request) for c in prepare_cases(runtime, prompts, recorded(options)))
    return {question.key: question for question in questions}


def answer(
    runtime: Runtime,
    work: Iterable[Question | Turn],
    replies: Replies,
    deadline: float,
    lacking: int,
    on_step: Callable[..., None],
) -> None:
    """Store replies until about `deadline`, and at least `lacking` of them."""
    rest, written, asked = iter(work), deque[Question](), set[str]()
    started: list[tuple[Question | Turn, float]] = []
    winding_down = 0.0  # the seconds that the work under way still needs

    def in_time() -> Iterator[Request]:
        while len(asked) < lacking or time.monotonic() + winding_down < deadline:
            if (item := written.popleft() if written else next(rest, None)) is None:
                return
            if isinstance(item, Question):
                if item.key in asked or item.key in replies:
                    continue
                asked.add(item.key)
            started.append((item, time.monotonic()))
            yield item.request

    last = time.monotonic()
    with closing(runtime.run_many(in_time(), hidden_states=True)) as results:
        for index, result in results:
            if isinstance(result, ForerunError):
                raise result
            (item, start), now = started[index], time.monotonic()
            if isinstance(item, Turn):
                written.extend(filter(None, [item.question(result.reply.text)]))
            else:
                notes = {"shared": item.shared, "seconds": now - last}
                replies.add(item.key, _example(result, {} if item.shared is None else notes))
                last, winding_down = now, max(winding_down, (now - start) / 2)
            on_step(steps=isinstance(item, Question))


def _example(ending: Ending, notes: dict[str, Any]) -> Example:
    """Each token's hidden state comes with the reply, so that none is run twice."""
    reply, tops = ending.reply, [entry.top for entry in ending.logprobs]
    return Example(
        prompt=np.array(reply.prompt_token_ids, np.int32),
        reply=np.array(reply.token_ids, np.int32),
        top_ids=np.array([[choice.token_id for choice in top] for top in tops], np.int32),
        top_probs=np.exp(np.array([[choice.logprob for choice in top] for top in tops], "f4")),
        hidden=ending.hidden_states[:-1].clip(-_F16_MAX, _F16_MAX).astype(np.float16),
        notes=notes,
    )
