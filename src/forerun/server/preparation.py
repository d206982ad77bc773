"""From a request's body to the engine's requests, on threads other than the event loop's."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from forerun.digest import digest
from forerun.errors import RequestError
from forerun.requests.request import Request
from forerun.server.body import parse_body
from forerun.server.defaults import with_defaults
from forerun.server.failures import ErrorForm
from forerun.server.protocol import Api, Call, Service, Writer

_LARGE_BODY_BYTES = 64 * 2**10  # a smaller one is parsed and tokenised within milliseconds
# These tell clients apart. Agents change prompt_cache_key and metadata with each conversation.
_CLIENT_FIELDS = ("user", "safety_identifier", "cache_salt")
_Cancelled = Callable[[], bool]
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Prepared:
    """A call that is ready to run. It keeps none of its JSON, which can be 25 times the body."""

    requests: list[Request]  # one for each choice
    writer: Writer
    error_form: ErrorForm
    ignored: list[str]  # names of fields


class Preparation:
    """Large bodies and schemas have threads of their own, so other calls never wait for them."""

    def __init__(self, service: Service) -> None:
        self._service = service
        # Few threads, since they compete with the kernels.
        self._small = _Pool(2, "forerun-prepare")
        self._large = _Pool(2, "forerun-prepare-large")
        self._schemas = _Pool(4, "forerun-prepare-schema")

    async def prepare(self, body: bytearray, api: Api, keys: Sequence[str]) -> Prepared:
        """`keys` are the API keys that the client sent, whether or not the server asks for one."""

        def parse() -> Call:
            fields = parse_body(body, self._service.limits)
            scope = digest([keys, *(_client_name(fields, name) for name in _CLIENT_FIELDS)])
            call = api.read(fields, self._service)
            return replace(call, overrides={**call.overrides, "scope": scope})

        def unless_schema(cancelled: _Cancelled) -> Prepared | None:
            call = parse()
            return None if call.has_schema else self._prepare(call, api, cancelled)

        pool = self._large if len(body) > _LARGE_BODY_BYTES else self._small
        if prepared := await pool.run(unless_schema):
            return prepared
        # Parsed anew, so that a call holds only its body while it waits.
        return await self._schemas.run(lambda cancelled: self._prepare(parse(), api, cancelled))

    def _prepare(self, call: Call, api: Api, cancelled: _Cancelled) -> Prepared:
        runtime, defaults = self._service.runtime, self._service.defaults
        prepared: list[Request] = []
        for prompt in call.prompts:
            options = with_defaults(call.options, defaults, prompt)
            if prepared:  # one compilation serves all
                request = runtime.prepare(prompt, replace(options, response_format=None), cancelled)
                first = prepared[0]
                prepared.append(replace(request, grammar=first.grammar, schema=first.schema))
            else:
                prepared.append(runtime.prepare(prompt, options, cancelled))
        requests = [
            replace(each, choice=i, **call.overrides) for each in prepared for i in range(call.n)
        ]
        return Prepared(requests, call.writer(requests), api.error_form, call.ignored)


def _client_name(fields: dict[str, Any], name: str) -> object:
    if isinstance(value := fields.pop(name, None), list | dict):
        raise RequestError(f"{name} must be a string", name)
    return value


class _Pool:
    """Threads for work that is told when its caller has been cancelled."""

    def __init__(self, threads: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        # Callers wait here, since the executor's queue would keep the work of cancelled ones.
        self._turns = asyncio.Semaphore(threads)

    async def run(self, work: Callable[[_Cancelled], _Result]) -> _Result:
        unwanted = threading.Event()
        async with self._turns:
            try:
                return await asyncio.wrap_future(self._executor.submit(work, unwanted.is_set))
            finally:
                unwanted.set()
