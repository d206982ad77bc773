"""The data step: the target answers the prompts through the batched engine."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from forerun.engine.results import Event
from forerun.errors import ContextError, ForerunError, RequestError
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt
from forerun.requests.request import Request
from forerun.runtime import Runtime
from forerun.training.progress import Progress
from forerun.training.replies import MIN_PROMPTS, Example, Replies, prompt_key

TOP_K = 20
_F16_MAX = float(np.finfo(np.float16).max)

_log = logging.getLogger("forerun")


def _example(event: Event) -> Example:
    """Each token's hidden state comes with the reply, so that none is run twice."""
    reply, states = event.reply, event.hidden_states
    assert reply is not None and reply.logprobs is not None and states is not None
    tops = [entry.top for entry in reply.logprobs]
    return Example(
        prompt=np.array(reply.prompt_token_ids, np.int32),
        reply=np.array(reply.token_ids, np.int32),
        top_ids=np.array([[choice.token_id for choice in top] for top in tops], np.int32),
        top_probs=np.exp(np.array([[choice.logprob for choice in top] for top in tops], "f4")),
        hidden=states[:-1].clip(-_F16_MAX, _F16_MAX).astype(np.float16),
    )


def prepare(
    runtime: Runtime, prompts: Sequence[TaskPrompt], options: Options
) -> dict[str, Request]:
    """The distinct prompts that fit the context, by key, as requests for greedy replies."""
    options = replace(options, temperature=0.0, repetition_penalty=1.0, logprobs=TOP_K)
    requests = {}
    num_long = 0
    for number, item in enumerate(prompts, start=1):
        try:
            request = runtime.prepare(item.prompt, options)
        except ContextError:
            num_long += 1
        except RequestError as error:
            raise ForerunError(f"prompt {number}: {error}") from None
        else:
            requests[prompt_key(request.prompt_ids)] = request
    if num_long:
        _log.warning("left out %d prompts that fill the context of %d", num_long, runtime.context)
    if len(requests) < MIN_PROMPTS:
        raise ForerunError(
            f"training needs at least {MIN_PROMPTS} distinct prompts that fit the context, and "
            f"there are {len(requests)}; a few hundred work well"
        )
    return requests


def answer(
    runtime: Runtime, requests: Mapping[str, Request], replies: Replies, deadline: float
) -> list[str]:
    """Store the replies that are missing, starting none after `deadline`. Returns the keys held."""
    # In an order that follows neither the file nor the split, so that any part is a fair sample.
    missing = sorted((key for key in requests if key not in replies), key=lambda key: key[::-1])
    num_stored = len(requests) - len(missing)
    if num_stored:
        _log.info("reusing %d replies from %s", num_stored, replies.folder)

    def in_time() -> Iterator[Request]:
        for count, key in enumerate(missing, start=num_stored):
            if count >= MIN_PROMPTS and time.monotonic() > deadline:
                return
            yield requests[key]

    if missing:
        _log.info("answering %d prompts into %s", len(missing), replies.folder)
        progress, start = Progress("answering"), time.monotonic()
        with closing(runtime.run_many(in_time(), hidden_states=True)) as results:
            for count, (index, event) in enumerate(results, start=1):
                if isinstance(event, ForerunError):
                    raise event
                replies.add(missing[index], _example(event))
                spent = (time.monotonic() - start) / max(deadline - start, 1e-9)
                progress.update(max(count / len(missing), min(spent, 0.99)), f"{count} replies")
    keys = [key for key in requests if key in replies]
    if len(keys) < len(requests):
        _log.info("the time budget allowed replies to %d of %d prompts", len(keys), len(requests))
    return keys
