"""From the flat items of the Responses and Messages APIs to chat messages."""

from typing import Any

from forerun.server.protocol import Json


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
