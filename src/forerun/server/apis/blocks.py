"""What the Responses and Messages APIs share: a chat, and a reply, as a flat list of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from forerun.engine.results import Event
from forerun.errors import RequestError
from forerun.parts import Part, ToolCall, joined
from forerun.server.call import Call
from forerun.server.fields import Json
from forerun.server.protocol import Writer


class Item(NamedTuple):
    """An object in a request's body, whose refusals say where it is."""

    fields: Json
    where: str = ""  # such as input[2].content[0]

    def get(self, key: str) -> Any:
        return self.fields.get(key)

    def text(self, key: str) -> str:
        if not isinstance(value := self.get(key), str):
            raise self.refusal(f"needs {key}, as a string")
        return value

    def items(self, key: str) -> list["Item"]:
        value, where = self.get(key), f"{self.where}.{key}".lstrip(".")
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise Item({}, where).refusal("must be a string or a list of objects")
        return [Item(each, f"{where}[{index}]") for index, each in enumerate(value)]

    def joined(
        self, key: str, kinds: Mapping[str, str] = {"text": "text"}, between: str = "\n"
    ) -> str:
        """A string, or a list of parts. `kinds` has the key of the text in each type of part."""
        if isinstance(value := self.get(key), str):
            return value
        texts = []
        for part in self.items(key):
            if not (text_key := kinds.get(str(part.get("type")))):
                raise part.wrong_type("send only text, since no other input is supported")
            texts.append(part.text(text_key))
        return between.join(texts)

    def wrong_type(self, remedy: str) -> RequestError:
        return self.refusal(f"has the type {self.get('type')!r:.40}; {remedy}")

    def refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self.where} {problem}", self.where.split("[")[0].split(".")[0])


class Turns:
    """An assistant's reasoning, text and calls, in that order, make one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, text: str) -> None:
        is_first = all(message["role"] == "system" for message in self.messages)
        if role in ("system", "developer") and is_first:  # many templates take only one
            system = self.messages[0] if self.messages else self._start("system")
            self._extend(system, "content", text, "\n\n")
        elif role == "assistant":
            self._extend(self._assistant(), "content", text)
        elif role == "user" and self.messages and self.messages[-1]["role"] == "user":
            self._extend(self.messages[-1], "content", text, "\n\n")  # some templates want turns
        else:
            self._start(role)["content"] = text

    def think(self, text: str) -> None:
        if text:
            message = self._assistant()
            if message["content"] or "tool_calls" in message:
                message = self._start("assistant")
            self._extend(message, "reasoning_content", text)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._assistant().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self._start("tool").update(content=text, tool_call_id=call_id)

    def _assistant(self) -> Json:
        is_open = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1] if is_open else self._start("assistant")

    def _start(self, role: str) -> Json:
        self.messages.append({"role": role, "content": ""})
        return self.messages[-1]

    @staticmethod
    def _extend(message: Json, key: str, text: str, between: str = "\n") -> None:
        message[key] = between.join(filter(None, (message.get(key), text)))


def response_format(flat: Any) -> Any:
    """From a format that has its schema beside its type, to the form of chat completions."""
    if flat is None or flat.get("type") != "json_schema":
        return flat
    return {"type": "json_schema", "json_schema": {k: v for k, v in flat.items() if k != "type"}}


def _emptied(part: Part) -> Part:
    return replace(part, arguments="") if isinstance(part, ToolCall) else replace(part, text="")


class BlockWriter(Writer, ABC):
    """Streams one reply as blocks: each call is one, and so is each run of one kind of text."""

    def __init__(self, call: Call, stream: bool, answer: Json) -> None:
        super().__init__(call, stream, answer)
        self._index = 0  # of the block that is open, or else of the next
        self._open: list[Part] = []  # what that block has so far

    def events(self, index: int, event: Event) -> Iterator[Json]:
        return self._add(event.parts)

    def _add(self, parts: Iterable[Part]) -> Iterator[Json]:
        for part in parts:
            if self._open and type(part) is not type(self._open[0]):
                yield from self._close()
            if not self._open:
                yield from self._start(_emptied(part))
            self._open.append(part)
            yield self._delta(part)
            if isinstance(part, ToolCall):
                yield from self._close()

    def _close(self) -> Iterator[Json]:
        for block in joined(self._open):
            yield from self._stop(block)
            self._index, self._open = self._index + 1, []

    @abstractmethod
    def _start(self, empty: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, part: Part) -> Json: ...

    @abstractmethod
    def _stop(self, whole: Part) -> Iterator[Json]: ...
