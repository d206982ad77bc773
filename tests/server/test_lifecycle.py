"""Clients that wait or leave, and a server that is stopped or breaks."""

import json
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version

import openai
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from forerun.engine.scheduler import MAX_RUNNING
from tests.imports import SLOW_IMPORTS
from tests.server.harness import (
    CHAT,
    ENDLESS,
    LONG,
    ROOT,
    SLOW,
    serve_tuned,
    streamed_text,
    wait_until,
)

LIMITS = {"choices": MAX_RUNNING, "queue": MAX_RUNNING + 2, "keep_alive_s": 0.05, "stall_s": 0.5}


@pytest.fixture(scope="module")
def slow(tmp_path_factory, long_model):
    with serve_tuned(tmp_path_factory.mktemp("slow"), LIMITS, model=long_model, **SLOW) as server:
        yield server


@pytest.fixture
def mortal(tmp_path, long_model):
    with serve_tuned(tmp_path, LIMITS, model=long_model, **SLOW) as server:
        yield server


@contextmanager
def full_batch(server):
    with closing(server.send("POST", CHAT, {**LONG, "n": MAX_RUNNING})):
        server.wait_for_load(MAX_RUNNING)
        yield


def refuses_connections(server):
    try:
        server.fetch("GET", "/health")
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_work(slow, stream):
    before = slow.metrics().get("replies_total:cancelled", 0)
    with closing(slow.send("POST", CHAT, {**LONG, "n": 2, "stream": stream})):
        slow.wait_for_load(2)
    slow.wait_for_load(0)
    assert slow.metrics()["replies_total:cancelled"] == before + 2


def test_the_queue_keeps_streams_alive_has_a_limit_and_forgets_those_who_leave(slow):
    with full_batch(slow):
        with ExitStack() as queued:
            streaming, _ = (
                queued.enter_context(closing(slow.send("POST", CHAT, {**LONG, "stream": stream})))
                for stream in (True, False)
            )
            slow.wait_for_load(MAX_RUNNING, waiting=2)
            with streaming.getresponse() as response:
                assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
                with pytest.raises(openai.RateLimitError) as caught:
                    slow.chat()
            assert caught.value.response.headers["retry-after"] == "1"
        slow.wait_for_load(MAX_RUNNING, waiting=0)
        patient = slow.chat(stream=True, max_tokens=4)
    assert streamed_text(patient) == slow.text(max_tokens=4)


def test_a_body_that_never_arrives_times_out(slow):
    assert slow.fetch("POST", CHAT, b"{", {"Content-Length": "100"})[0] == 408


def test_a_reply_that_fails_midway_leaves_the_others_alone(slow):
    void = {"$ref": "#/$defs/void"}
    schema = {"$defs": {"void": void}, "type": "array", "items": void, "minItems": 1}
    dead_end = {"type": "json_schema", "json_schema": {"name": "void", "schema": schema}}
    expected = slow.text()
    bystander = slow.chat(stream=True)
    with pytest.raises(openai.BadRequestError, match="no way to go on"):
        slow.chat(response_format=dead_end, n=2)
    failing = slow.chat(response_format=dead_end, stream=True)
    with pytest.raises(openai.APIError, match="no way to go on"):
        list(failing)
    assert streamed_text(bystander) == expected


@pytest.mark.slow
def test_sigterm_finishes_running_replies_and_exits_cleanly(mortal):
    fields = {"max_tokens": 60, **ENDLESS}
    with ThreadPoolExecutor(1) as client:
        whole = client.submit(mortal.chat, **fields)
        mortal.wait_for_load(1)
        stream = mortal.chat(stream=True, **fields)
        mortal.process.terminate()
        assert streamed_text(stream) == whole.result().choices[0].message.content
    assert whole.result().usage.completion_tokens == 60
    assert mortal.process.wait(60) == 0


@pytest.mark.slow
def test_a_second_interrupt_drops_running_replies(mortal):
    stream = mortal.chat(stream=True, **LONG)
    mortal.process.send_signal(signal.SIGINT)
    wait_until(lambda: refuses_connections(mortal))
    assert mortal.process.poll() is None
    mortal.process.send_signal(signal.SIGINT)
    assert mortal.process.wait(60) == 0
    with pytest.raises(Exception, match=r"(?i)connection"):
        list(stream)


@pytest.mark.slow
def test_if_the_engine_dies_health_and_every_request_fail(mortal):
    mortal.doomed = True
    with closing(mortal.send("POST", CHAT, {**LONG, "n": MAX_RUNNING})) as running:
        mortal.wait_for_load(MAX_RUNNING)
        waiting = mortal.chat(stream=True)
        mortal.wait_for_load(MAX_RUNNING, waiting=1)
        mortal.process.send_signal(signal.SIGUSR1)
        response = running.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (500, "server_error")
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(waiting)
    assert mortal.fetch("GET", "/health")[0] == mortal.fetch("POST", CHAT, LONG)[0] == 503


def test_a_start_imports_no_slow_library():
    program = "import sys, forerun.cli.serve; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "uvicorn" in imported and imported.isdisjoint(SLOW_IMPORTS)


def test_uvicorn_has_an_upper_bound_since_its_internals_are_used():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (needed,) = (each for each in map(Requirement, listed) if each.name == "uvicorn")
    installed = Version(version("uvicorn"))
    assert installed in needed.specifier and "1.0" not in needed.specifier
