"""What clients can make the server hold: connections, bodies, threads and log-probabilities."""

import json
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import openai
import psutil
import pytest

from tests.server.harness import (
    CHAT,
    ENDLESS,
    HELLO,
    MIB,
    num_answered,
    schema_format,
    serve_tuned,
    unfinished_post,
    wait_until,
)

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
ALTERNATIVES = {"logprobs": True, "top_logprobs": 20, **ENDLESS}
HANGS = {"messages": HELLO, "stop": "hang"}


@pytest.fixture(scope="module")
def patient(tmp_path_factory, chat_model):
    """No deadline passes during a test, so only the limits on amounts can help."""
    limits = {"first_request_s": 600, "stall_s": 600, "held_logprobs": 5000}
    folder = tmp_path_factory.mktemp("patient")
    with serve_tuned(folder, limits, ["-n 1024"], model=chat_model, draft=["none"]) as server:
        yield server


@pytest.fixture(scope="module")
def hasty(tmp_path_factory, chat_model):
    limits = {"first_request_s": 0.3, "next_request_s": 0.3, "stall_s": 0.3}
    folder = tmp_path_factory.mktemp("hasty")
    with serve_tuned(folder, limits, model=chat_model, draft=["none"]) as server:
        yield server


def read_to_end(raw):
    with suppress(ConnectionError):
        while raw.recv(MIB):
            pass


@contextmanager
def hanging(server, count, **fields):
    """Requests whose preparation has begun, and ends only when it is cancelled."""
    expected = server.log.read_text().count("hanging") + count
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(closing(server.send("POST", CHAT, {**HANGS, **fields})))
        wait_until(lambda: server.log.read_text().count("hanging") == expected)
        yield
    wait_until(lambda: server.log.read_text().count("cancelled") == expected)


@pytest.mark.parametrize("sent", ["nothing", "headers", "body"])
@pytest.mark.slow
def test_more_silent_connections_than_files_lock_nobody_out(patient, sent):
    data = {"nothing": b"", "headers": HEALTH[:20], "body": unfinished_post(100)}[sent]
    expected = patient.text()
    with hanging(patient, 1), patient.connections(1100, data) as sockets:
        assert patient.fetch("GET", "/health")[0] == 200 and patient.text() == expected
        assert num_answered(sockets[:300]) == 300 and num_answered(sockets[-700:]) == 0
        log = patient.log.read_text()
        assert log.count("hanging") == log.count("cancelled") + 1  # the oldest, but not silent


@pytest.mark.parametrize("data", [b"", HEALTH, HEALTH + b"G"], ids=["new", "used", "begun"])
@pytest.mark.slow
def test_an_idle_connection_times_out(hasty, data):
    with hasty.connections(1, data) as (raw,):
        read_to_end(raw)
    assert hasty.fetch("GET", "/health")[0] == 200


@pytest.mark.parametrize(
    "start", [HEALTH[:-2] + b"X: ", unfinished_post(5 * MIB)[:100]], ids=["header", "refused body"]
)
def test_a_byte_now_and_then_does_not_keep_a_connection(hasty, start):
    with hasty.connections(1, start) as (raw,), pytest.raises(ConnectionError):
        for _ in range(1000):
            raw.sendall(b"x")
            time.sleep(0.02)


def test_a_call_may_outlast_the_idle_time(hasty):
    with hanging(hasty, 1):
        time.sleep(0.6)
        assert "cancelled" not in hasty.log.read_text()


def test_endless_headers_are_refused(patient):
    with patient.connections(1, HEALTH[:-2] + b"X: " + b"x" * 8 * MIB) as sockets:
        wait_until(lambda: num_answered(sockets))


@pytest.mark.parametrize("answered", [False, True])
def test_broken_chunks_close_the_connection_without_a_traceback(patient, answered):
    head = b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with patient.connections(1, head if answered else head + b"zz\r\n") as (raw,):
        assert raw.recv(12) == (b"HTTP/1.1 404" if answered else b"HTTP/1.1 400")
        if answered:
            raw.sendall(b"zz\r\n")
        read_to_end(raw)
    assert patient.fetch("GET", "/health")[0] == 200
    assert "Traceback" not in patient.log.read_text()


@pytest.mark.slow
def test_more_eager_clients_than_connections_are_all_answered(patient):
    with patient.connections(1100, HEALTH) as sockets:
        assert {raw.recv(12) for raw in sockets} == {b"HTTP/1.1 200"}


@pytest.mark.slow
def test_unfinished_bodies_share_one_limit_and_the_largest_gives_way(patient):
    process = psutil.Process(patient.process.pid)
    before = process.memory_info().rss
    with patient.connections(100, unfinished_post(4 * MIB)) as sockets:
        wait_until(lambda: num_answered(sockets) >= 100 - 16)
        assert process.memory_info().rss - before < 200 * MIB
        assert sockets[0].recv(12) == b"HTTP/1.1 429"
        assert patient.text(extra_body={"padding": " " * MIB}) == patient.text()


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_share_one_limit_and_the_largest_gives_way(patient, stream):
    small = patient.chat(stream=True, max_tokens=100, **ALTERNATIVES)
    with pytest.raises(openai.APIError, match="5000 log-probabilities") as caught:
        list(patient.chat(n=16, max_tokens=400, stream=stream, **ALTERNATIVES))
    assert stream or caught.value.status_code == 429
    assert list(small)[-1].choices[0].finish_reason == "length"
    patient.wait_for_load(0)
    assert patient.chat(max_tokens=230, **ALTERNATIVES).usage.completion_tokens == 230


def test_a_long_answer_is_sent_as_it_is_encoded(patient):
    def answer(max_tokens):
        body = {"messages": HELLO, "max_tokens": max_tokens, **ALTERNATIVES}
        _, headers, text = patient.fetch("POST", CHAT, body)
        return headers["content-length"], json.loads(text)["choices"][0]["logprobs"]["content"]

    (length, short), (no_length, long) = answer(5), answer(200)
    assert length and not no_length and long[:5] == short


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_a_client_that_stops_reading_is_closed_cleanly(hasty, stream):
    before = hasty.log.read_text().count("stopped reading")
    body = {"messages": HELLO, "n": 2, "max_tokens": 480, "stream": stream, **ALTERNATIVES}
    hasty.ask_and_never_read(body)
    hasty.wait_for_load(0)
    log = hasty.log.read_text()
    assert log.count("stopped reading") == before + 1 and "ASGI" not in log


def test_slow_preparations_hold_up_nobody_and_stop_when_their_clients_leave(patient):
    formatted = {"response_format": schema_format({"const": 7})}
    expected = patient.text()
    padded = {"padding": " " * MIB}
    with hanging(patient, 2, **formatted, **padded):
        assert patient.text(**formatted) == "7" and patient.text(extra_body=padded) == expected
    with hanging(patient, 4, **formatted):
        assert patient.text() == expected
    with hanging(patient, 4, response_format={"type": "json_object", "schema": {"const": 7}}):
        assert patient.text() == expected
    with hanging(patient, 2, **padded):
        assert patient.text() == expected


def test_a_preparation_without_memory_can_be_tried_again(patient):
    with pytest.raises(openai.RateLimitError, match="no memory"):
        patient.chat(stop="no memory")


@pytest.mark.slow
def test_sigterm_is_honoured_whatever_clients_hold(tmp_path, chat_model):
    with (
        serve_tuned(tmp_path, {"last_read_s": 0.2}, model=chat_model, draft=["none"]) as server,
        server.connections(50),
        server.connections(5, unfinished_post(MIB)),
        hanging(server, 2),
    ):
        server.process.terminate()
        assert server.process.wait(60) == 0
