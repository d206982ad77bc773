"""Answers a batch's records many at a time, and gives each reply back as it finishes."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from forerun.batch.items import Item
from forerun.checkpoint.interface import Checkpoint, fingerprint
from forerun.engine.results import Reply, unfinished_json
from forerun.errors import ForerunError, RequestError
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.runtime import Runtime


def identity(runtime: Runtime, checkpoint: Checkpoint, options: Options) -> dict[str, Any]:
    """What replies depend on. The drafters, the threads and the model's folder are not among it.

    What was not given is left out, so that an option of a later release changes no digest.
    """
    given = asdict(options) | {
        "model": fingerprint(checkpoint),
        "dtype": runtime.target.info.dtype,
        "context": runtime.settings.context,
        "chat_template": runtime.codec.template_source,
        "generation_config": dict(sorted(checkpoint.generation_config.items())),
    }
    return {
        key: given[key]
        for key in sorted(given)
        if given[key] is not None and given[key] is not False
    }


def answer(
    runtime: Runtime, items: Iterable[Item], options: Options
) -> Generator[tuple[Item, Reply | ForerunError], None, None]:
    """A record's own failure is its outcome. The engine's is raised."""
    running: dict[int, tuple[Item, bool]] = {}  # each with whether its reply is to be JSON

    def requests() -> Iterator[Request | ForerunError]:
        for index, item in enumerate(items):
            request = _prepare(runtime, item, options)
            running[index] = item, isinstance(request, Request) and request.schema is not None
            yield request

    with closing(runtime.run_many(requests())) as results:
        for index, result in results:
            if runtime.failure:
                raise runtime.failure
            outcome = result if isinstance(result, ForerunError) else result.reply
            item, is_json = running.pop(index)
            if is_json and isinstance(outcome, Reply):
                outcome = unfinished_json(outcome) or outcome
            yield item, outcome


def _prepare(runtime: Runtime, item: Item, options: Options) -> Request | ForerunError:
    if isinstance(item.prompt, RequestError):
        return item.prompt
    try:
        return runtime.prepare(item.prompt, replace(options, **item.options))
    except RequestError as error:
        return error.with_traceback(None)
