"""A reply as a stream of parts. Each API only translates these."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    """Some of the reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """It arrives whole, since until its end it may still turn out to be text."""

    id: str
    name: str
    arguments: str  # a JSON object

    def for_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


Part = Content | Thought | ToolCall
Released = tuple[str, list[Part]]  # some of the whole text, and the parts in it


class PartStream(Protocol):
    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply."""

    @property
    def is_reasoning(self) -> bool: ...

    def push(self, token: int) -> Released: ...

    def flush(self, *, cut: bool) -> Released:
        """Release what is held back, once the reply has ended or the limit has `cut` it."""


def joined(parts: Iterable[Part]) -> list[Part]:
    """With each run of text of one kind as one part."""
    result: list[Part] = []
    for kind, group in groupby(parts, type):
        run = list(group)
        texts = [part.text for part in run if not isinstance(part, ToolCall)]
        whole = (Content if kind is Content else Thought)("".join(texts))
        result += [whole] if texts else run
    return result


def fields(parts: Iterable[Part]) -> dict[str, Any]:
    """The `content`, `reasoning` and `tool_calls` of a `Reply` or `Chunk`."""
    every = list(parts)
    return {
        "content": "".join(part.text for part in every if isinstance(part, Content)),
        "reasoning": "".join(part.text for part in every if isinstance(part, Thought)),
        "tool_calls": [part.for_openai() for part in every if isinstance(part, ToolCall)],
    }
