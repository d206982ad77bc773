"""Mixed requests, good and bad: against a small memory budget, and among hostile clients.

With FORERUN_SOAK_ROUNDS=N, the hostile clients run N rounds at full size. Pass `-m slow`, and `-s`
to watch.
"""

import json
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

import forerun
from tests.server.harness import (
    CHAT,
    ENDLESS,
    HELLO,
    MIB,
    schema_format,
    serve_tuned,
    streamed_text,
    user,
    wait_until,
)
from tests.server.hostile import MANY_PATTERNS, Hostile

pytestmark = pytest.mark.slow

TOKEN_BYTES = 2 * 512  # the target's cache and the draft's, in f32
BUDGET_TOKENS = 2000
ROUNDS, MIXED, BURST = 4, 230, 20
BURST_TOKENS = 3 * BUDGET_TOKENS // BURST  # for each request
KINDS = {"whole": 5, "stream": 5, "schema": 1, "leaves": 3, "bad": 3}
# Megabytes of stream, which is more than the buffers of a socket hold.
FLOOD = {"n": 12, "max_tokens": 480, "logprobs": True, "top_logprobs": 20, "stream": True}
LONG_SOAK = int(os.environ.get("FORERUN_SOAK_ROUNDS", 0))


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


def plain_replies(model):
    """Greedy and seeded requests, each with the text that plain decoding gives it."""
    requests = [
        {"max_tokens": 12, **({"temperature": 1, "seed": i} if i % 2 else {})} for i in range(12)
    ]
    for i in (0, 1):
        requests[i]["response_format"] = schema_format({"type": "string", "minLength": 20 + i})
    with forerun.load(str(model), draft="none", threads=1) as engine:
        return [
            (prompt := user(f"{i} " * 9 * (i + 1)), fields, engine.generate(prompt, **fields).text)
            for i, fields in enumerate(requests)
        ]


def ask_until(done, server, replies, seed):
    """Each request has a new connection, which has to get past those of the hostile clients."""
    dice, count = random.Random(seed), 0
    while not done.is_set():
        messages, fields, expected = dice.choice(replies)
        fields = {**fields, "extra_headers": {"Connection": "close"}}
        if dice.random() < 0.5:
            assert streamed_text(server.chat(messages, stream=True, **fields)) == expected
        else:
            assert server.text(messages, **fields) == expected
        count += 1
        done.wait(0.05)
    return count


def hostile_round(hostile, replies, turn):
    """Returns how many well-formed requests were answered meanwhile."""
    done, attempts = threading.Event(), hostile.all()
    with ThreadPoolExecutor(2 + len(attempts)) as clients:
        asking = [
            clients.submit(ask_until, done, hostile.server, replies, 2 * turn + i) for i in (0, 1)
        ]
        try:
            list(clients.map(lambda attempt: attempt(), attempts))
        finally:
            done.set()
    return sum(client.result() for client in asking)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces an address-space cap")
@pytest.mark.timeout(300 * max(1, LONG_SOAK))
def test_soak_among_hostile_clients(tmp_path, long_model, tiny_draft):
    replies = plain_replies(long_model)
    settings = {"model": long_model, "draft": [tiny_draft, "lookup"], "context": 8192}
    limits = {"stall_s": 10} if LONG_SOAK else {"stall_s": 2, "last_read_s": 0.2}
    with serve_tuned(tmp_path, limits, ["-n 1024", "-v 3500000"], **settings) as server:
        process, hostile = (
            psutil.Process(server.process.pid),
            Hostile(server, 1 if LONG_SOAK else 0.1),
        )
        resident, files = [], process.num_fds()
        for turn in range(max(2, LONG_SOAK)):
            answered = hostile_round(hostile, replies, turn)
            server.wait_for_load(0)
            wait_until(lambda: process.num_fds() < files + 16)
            resident.append(process.memory_info().rss // MIB)
            print(f"round {turn}: {answered} right replies, {resident[-1]} MiB resident")
            assert answered > 2

        # The allocator keeps what a peak needed, so the first half sets the level.
        half = len(resident) // 2
        assert max(resident[half:]) < max(resident[:half]) + 64, resident
        metrics = server.metrics()
        assert "replies_total:error" not in metrics
        assert not any(name.startswith("refusals_total:5") for name in metrics)
        slow = {"messages": HELLO, "response_format": schema_format(MANY_PATTERNS)}
        with server.connections(1100), closing(server.send("POST", CHAT, slow)):
            assert server.fetch("GET", "/health")[0] == 200
            server.process.terminate()
            assert server.process.wait(60) == 0
