"""What the transport needs of an API: a call to run, and a writer for its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from forerun.engine.results import Ending, Event, Reply
from forerun.errors import ForerunError
from forerun.grammar.response_format import in_openai_form
from forerun.requests.options import Options, Prompt
from forerun.requests.request import Request
from forerun.runtime import Runtime
from forerun.server.encoding import to_json
from forerun.server.failures import ErrorForm, openai_form
from forerun.server.limits import Limits

Json = dict[str, Any]
Finished = tuple[Reply, Ending]


@dataclass(frozen=True)
class Service:
    """What is served."""

    runtime: Runtime
    limits: Limits = field(default_factory=Limits)
    alias: str | None = None
    defaults: Options = field(default_factory=Options)

    @property
    def name(self) -> str:
        return self.alias or self.runtime.target.info.name


class Writer(ABC):
    """Writes the answer to one call, whole or as the events of a stream."""

    stream = False
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    done: ClassVar[bytes] = b""  # after the last event of a stream that has not failed

    @abstractmethod
    def whole(self, replies: Sequence[Finished]) -> Json: ...

    def opening(self) -> list[Json]:
        return []

    def events(self, index: int, event: Event) -> list[Json]:
        """What one pass adds to the reply of this index."""
        return []

    def closing(self, replies: Sequence[Finished]) -> list[Json]:
        return []

    def failure(self, error: ForerunError) -> list[Json]:
        """The end of a stream that has begun."""
        return [openai_form(error)]

    def frame(self, event: Json) -> bytes:
        return b"data: " + to_json(event) + b"\n\n"


class NamedEvents(Writer):
    """For the APIs that name each event after its type."""

    def frame(self, event: Json) -> bytes:
        return f"event: {event['type']}\n".encode() + super().frame(event)


@dataclass(frozen=True, kw_only=True)
class Call:
    """One HTTP request: `n` replies to each of its prompts. Reply `p * n + i` answers prompt p."""

    prompts: list[Prompt]
    options: Options = field(default_factory=Options)
    n: int = 1
    # Fields of each `Request`, for what a route can ask and `Options` cannot.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    writer: Callable[[Sequence[Request]], Writer]
    ignored: list[str]  # the names of fields that have no effect

    @property
    def has_schema(self) -> bool:
        wanted = in_openai_form(self.options.response_format) or {}
        return bool(self.options.tools) or wanted.get("type") == "json_schema" or "schema" in wanted


@dataclass(frozen=True)
class Api:
    """One POST route. It answers with and without /v1 before its path."""

    path: str
    read: Callable[[Mapping[str, Any], Service], Call]
    error_form: ErrorForm = openai_form


def answered(answer: Json, ignored: list[str]) -> Call:
    """A call that needs no reply from the model."""

    class Known(Writer):
        def whole(self, replies: Sequence[Finished]) -> Json:
            return answer

    return Call(prompts=[], writer=lambda _: Known(), ignored=ignored)
