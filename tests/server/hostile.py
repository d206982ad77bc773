"""Clients that each try to harm the others. Each checks the answer that it gets itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from tests.server.harness import (
    CHAT,
    ENDLESS,
    HELLO,
    MIB,
    Endpoint,
    num_answered,
    schema_format,
    unfinished_post,
    user,
    wait_until,
)

MANY_PATTERNS = {"allOf": [{"type": "string", "pattern": f"^.*{i}.*$"} for i in range(1500)]}
LONG_PATTERN = {"type": "string", "pattern": "a?" * 40_000}


@dataclass
class Hostile:
    server: Endpoint
    scale: float  # of the costly amounts

    def all(self):
        return [
            self.silent_connections,
            self.unfinished_bodies,
            self.slow_schemas,
            self.huge_prompts,
            self.long_prompt,
            self.many_choices,
            self.many_logprobs,
            self.stops_reading,
            self.foreign_page,
        ]

    def silent_connections(self):
        with self.server.connections(1100) as sockets:
            wait_until(lambda: num_answered(sockets) > 1100 - 1024)

    def unfinished_bodies(self):
        count = int(400 * self.scale)
        with self.server.connections(count, unfinished_post(4 * MIB)) as sockets:
            wait_until(lambda: num_answered(sockets) >= count - 16)

    def slow_schemas(self):
        many, long = (
            {"messages": HELLO, "max_tokens": 1, "response_format": schema_format(schema)}
            for schema in (MANY_PATTERNS, LONG_PATTERN)
        )
        with closing(self._send(many)), closing(self._send(many)):  # these two leave
            assert self._status(long) == 400
        assert self._status(many) == 400

    def huge_prompts(self):
        parts = [{"type": "text", "text": "ab " * 1000}] * 1300
        for messages in (user(parts), user("a") * 120_000, user("a " * 500_000)):
            assert self._status({"messages": messages}) == 400

    def long_prompt(self):
        prompt = "~" * int(7000 * self.scale)
        assert self.server.chat(user(prompt), max_tokens=1).usage.prompt_tokens > len(prompt)

    def many_choices(self):
        with ThreadPoolExecutor(2) as clients:
            replies = clients.map(lambda _: self.server.chat(n=16, **ENDLESS), range(2))
        assert [len(reply.choices) for reply in replies] == [16, 16]

    def many_logprobs(self):
        tokens = int(2000 * self.scale**2)
        status, _, answer = self.server.fetch("POST", CHAT, _flood(tokens))
        assert status == 200 and json.loads(answer)["usage"]["completion_tokens"] == 16 * tokens

    def stops_reading(self):
        self.server.ask_and_never_read({**_flood(int(2000 * self.scale / 4)), "stream": True})

    def foreign_page(self):
        headers = {"Origin": "https://elsewhere.example", "Content-Type": "text/plain"}
        assert self.server.fetch("POST", CHAT, {"messages": HELLO}, headers)[0] == 403

    def _send(self, body):
        return self.server.send("POST", CHAT, body)

    def _status(self, body):
        """A large body may lose out to the unfinished ones, and is then sent again."""

        def final_status():
            status = self.server.fetch("POST", CHAT, body)[0]
            return status not in (408, 429) and status

        return wait_until(final_status)


def _flood(tokens):
    logprobs = {"logprobs": True, "top_logprobs": 20}
    return {"messages": HELLO, "n": 16, "max_tokens": tokens, **logprobs, **ENDLESS}
