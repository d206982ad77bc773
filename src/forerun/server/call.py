"""One HTTP request as an API reads it: from the JSON of its body to the engine's requests."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NoReturn, TypeVar

from forerun.digest import digest
from forerun.errors import RequestError, check_unicode
from forerun.grammar.response_format import in_openai_form
from forerun.requests.options import Options, Prompt
from forerun.requests.request import Request
from forerun.server.fields import Body, Json
from forerun.server.service import Limits, Service

MAX_NAMED = 32  # of the fields that have no effect, in one response
_Body = TypeVar("_Body", bound=Body)


class NeedsCompiling(Exception):
    """The call has a schema, which this thread may not compile: it is kept for quick work."""


@dataclass
class Call:
    """Nothing that outlives its preparation may keep it: its JSON can be 25 times the body."""

    service: Service
    body: Json
    keys: Sequence[str]  # the API keys that the client sent, whether or not we ask for one
    cancelled: Callable[[], bool]
    may_compile: bool
    scope: str = ""  # requests share prefixes only if theirs are equal
    ignored: list[str] = field(default_factory=list)  # the names of fields that have no effect
    requests: list[Request] = field(default_factory=list)  # one for each reply

    def read(self, kind: type[_Body]) -> tuple[_Body, Options]:
        """The fields that the API has to translate, and the options that the others give."""
        options, overruled = kind.take_options(self.body)
        given = kind.checked(self.body)
        # One more than can be shown, so that the notice says there are more.
        self.ignored = [*overruled, *islice(given.unknown(kind.lacking), MAX_NAMED + 1)]
        self.scope = digest([self.keys, given.user, given.safety_identifier, given.cache_salt])
        if options.stop:
            name = next(name for name, option in kind.spellings.items() if option == "stop")
            _check_stops(options.stop, name, self.service.limits)
        return given, options

    def prepare(self, prompts: Sequence[Prompt], options: Options, n: int = 1, **task: Any) -> None:
        """Ask for `n` replies to each prompt. Request `p * n + i` answers prompt p.

        `task` sets fields of each `Request`, for what a route can ask and `Options` cannot.
        """
        service = self.service
        if n * len(prompts) > service.limits.choices:
            raise RequestError(
                f"n times the number of prompts is over the limit of {service.limits.choices} "
                "replies; send several requests",
                "n" if n > 1 else "prompt",
            )
        if _has_schema(options) and not self.may_compile:
            raise NeedsCompiling
        for prompt in prompts:
            filled = service.with_defaults(options, prompt)
            request = service.runtime.prepare(prompt, filled, self.cancelled)
            if not self.requests:  # one compilation serves all
                options = replace(options, response_format=None)
                task |= {"grammar": request.grammar, "schema": request.schema, "scope": self.scope}
            self.requests += (replace(request, choice=i, **task) for i in range(n))

    def tokenize(self, prompt: Prompt, options: Options) -> list[int]:
        return self.service.runtime.tokenize(prompt, self.service.with_defaults(options, prompt))


def _check_stops(stop: str | Sequence[str], name: str, limits: Limits) -> None:
    texts = [stop] if isinstance(stop, str) else stop
    if len(texts) > limits.stops or max(map(len, texts)) > limits.stop_chars:
        problem = f"is limited to {limits.stops} strings of {limits.stop_chars} characters"
        raise RequestError(f"{name} {problem}", name)
    check_unicode("".join(texts), name)


def _has_schema(options: Options) -> bool:
    wanted = in_openai_form(options.response_format) or {}
    return bool(options.tools) or wanted.get("type") == "json_schema" or "schema" in wanted


def parse_body(data: bytearray, nesting: int) -> Json:
    """The body's fields. One that is null counts as absent."""
    too_deep = f"the request body nests deeper than the limit of {nesting} levels"
    try:
        fields = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise RequestError(too_deep) from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the request body must be a JSON object")
    level: list[Any] = [fields]
    for _ in range(nesting):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]
    if level:
        raise RequestError(too_deep)
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
