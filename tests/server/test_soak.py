"""A thousand mixed requests, good and bad, against a small memory budget."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil

from tests.server.harness import CHAT, ENDLESS, HELLO, serve_tuned, streamed_text, wait_until

TOKEN_BYTES = 2 * 512  # the target's cache and the draft's, in f32
BUDGET_TOKENS = 2000
ROUNDS, MIXED, BURST = 4, 230, 20
BURST_TOKENS = 3 * BUDGET_TOKENS // BURST  # for each request
KINDS = {"whole": 5, "stream": 5, "schema": 1, "leaves": 3, "bad": 3}
# Megabytes of stream, which is more than the buffers of a socket hold.
FLOOD = {"n": 12, "max_tokens": 480, "logprobs": True, "top_logprobs": 20, "stream": True}


def user(text):
    return [{"role": "user", "content": text}]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


BAD_BODIES = [
    b'{"messages": [',
    b"\xff\xfe\xfd",
    b"[" * 5000,
    {"messages": user("half of \ud83c")},
    {"messages": HELLO, "stop": "\udf27", "stream": True},
    {"messages": user("too long " * 100)},
    {"messages": HELLO, "temperature": -1},
    {"messages": HELLO, "response_format": schema_format({"allOf": [{"const": 1}, {"const": 2}]})},
]


def mixed_request(server, number):
    dice = random.Random(number)
    (kind,) = dice.choices(list(KINDS), KINDS.values())
    fields = {
        "messages": user(f"{number % 40} " * dice.randint(1, 30)),
        "max_tokens": dice.randint(1, 16),
        **dice.choice([{}, {"temperature": 1}, {"temperature": 1, "seed": number}]),
        **dice.choice([{}, {"n": 2}, {"stop": "e"}, {"logprobs": True, "top_logprobs": 2}]),
    }
    if kind == "bad":
        assert server.fetch("POST", CHAT, dice.choice(BAD_BODIES))[0] == 400
    elif kind == "leaves":
        body = {**fields, "max_tokens": 400, "stream": dice.random() < 0.5}
        with closing(server.send("POST", CHAT, body)) as connection:
            if body["stream"]:
                with connection.getresponse() as response:
                    assert response.status == 200
                    response.read(dice.choice([0, 100]))
    elif kind == "stream":
        assert list(server.chat(stream=True, **fields))[-1].choices[0].finish_reason
    elif kind == "schema":
        fields = {**fields, "max_tokens": 80, "response_format": schema_format({"const": [number]})}
        assert json.loads(server.text(**fields)) == [number]
    else:
        assert server.chat(**fields).choices[0].finish_reason
    return kind


def burst(server, turn):
    prompts = [user(f"{i} of {turn}. ".ljust(BURST_TOKENS - 40, "~")) for i in range(BURST)]
    with ThreadPoolExecutor(BURST) as clients:
        texts = list(clients.map(lambda prompt: server.text(prompt, **ENDLESS), prompts))
    assert streamed_text(server.chat(prompts[-1], stream=True, **ENDLESS)) == texts[-1]


def test_soak(tmp_path, chat_model, tiny_draft):
    settings = {"draft": [tiny_draft, "lookup"], "gamma": 2}
    budget = BUDGET_TOKENS * TOKEN_BYTES
    with (
        serve_tuned(
            tmp_path, {"stall_s": 2}, model=chat_model, cache_budget=budget, **settings
        ) as server,
        ExitStack() as unread,
        ThreadPoolExecutor(8) as clients,
    ):
        process, expected = psutil.Process(server.process.pid), server.text()
        unread.enter_context(closing(server.send("POST", CHAT, {"messages": HELLO, **FLOOD})))
        kinds, resident, queued = Counter(), [], 0
        for turn in range(ROUNDS):
            numbers = range(turn * MIXED, (turn + 1) * MIXED)
            kinds.update(clients.map(mixed_request, [server] * MIXED, numbers))
            bursting = clients.submit(burst, server, turn)
            while not bursting.done():
                metrics = server.metrics()
                queued = max(queued, metrics["queue_length"])
                assert metrics["running"] < BURST / 2
            bursting.result()
            wait_until(lambda: "stopped reading" in server.log.read_text())
            server.wait_for_load(0)
            resident.append(process.memory_info().rss)

        assert kinds.total() + ROUNDS * BURST == 1000 and min(kinds.values()) > 30
        assert queued > 0 and server.text() == expected
        assert resident[-1] - resident[0] < 2 * 2**20, resident
        metrics = server.metrics()
        assert "replies_total:error" not in metrics and metrics["replies_total:cancelled"] > 30
        assert metrics["refusals_total:400"] == kinds["bad"]
        assert not any(name.startswith("refusals_total:5") for name in metrics)
        server.process.terminate()
        assert server.process.wait(60) == 0  # though that client is still connected
