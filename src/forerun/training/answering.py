"""The data step: the target answers the prompts through the batched engine."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace

import numpy as np

from forerun.analysis.bench.race import prepare_cases
from forerun.engine.results import Ending
from forerun.errors import ForerunError, log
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


def _example(ending: Ending) -> Example:
    """Each token's hidden state comes with the reply, so that none is run twice."""
    reply, tops = ending.reply, [entry.top for entry in ending.logprobs]
    return Example(
        prompt=np.array(reply.prompt_token_ids, np.int32),
        reply=np.array(reply.token_ids, np.int32),
        top_ids=np.array([[choice.token_id for choice in top] for top in tops], np.int32),
        top_probs=np.exp(np.array([[choice.logprob for choice in top] for top in tops], "f4")),
        hidden=ending.hidden_states[:-1].clip(-_F16_MAX, _F16_MAX).astype(np.float16),
    )


def prepare(
    runtime: Runtime, prompts: Sequence[TaskPrompt], options: Options
) -> dict[str, Request]:
    """The distinct prompts that fit the context, by key, as requests for greedy replies."""
    options = replace(options, temperature=0.0, repetition_penalty=1.0, logprobs=TOP_K)
    cases = prepare_cases(runtime, prompts, options)
    requests = {prompt_key(case.request.prompt_ids): case.request for case in cases}
    if len(requests) < MIN_PROMPTS:
        raise ForerunError(
            f"training needs at least {MIN_PROMPTS} distinct prompts that fit the context, and "
            f"there are {len(requests)}; a few hundred work well"
        )
    return requests


def answer(
    runtime: Runtime,
    requests: Mapping[str, Request],
    replies: Replies,
    deadline: float,
    progress: Progress,
) -> None:
    """Store the replies that are missing, starting none after `deadline`."""
    # In an order that follows neither the file nor the split, so that any part is a fair sample.
    missing = sorted((key for key in requests if key not in replies), key=lambda key: key[::-1])
    num_stored = len(requests) - len(missing)
    log.info("%s has %d of the %d replies", replies.folder, num_stored, len(requests))

    def in_time() -> Iterator[Request]:
        for count, key in enumerate(missing, start=num_stored):
            if count >= MIN_PROMPTS and time.monotonic() > deadline:
                log.info("the time budget allows only %d replies", count)
                return
            yield requests[key]

    seconds = deadline - time.monotonic()
    with (
        progress("replies", len(requests), done=num_stored, logged=True, seconds=seconds) as step,
        closing(runtime.run_many(in_time(), hidden_states=True)) as results,
    ):
        for index, result in results:
            if isinstance(result, ForerunError):
                raise result
            replies.add(missing[index], _example(result))
            step()
