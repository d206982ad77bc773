"""Bad requests, the limits, the API key and CORS."""

import asyncio
import json
import subprocess
import sys

import openai
import pytest
from starlette.responses import Response

from forerun.errors import ForerunError
from forerun.server.access import Access, AccessCheck
from tests.server.harness import CHAT, HELLO, Endpoint, environment

TOOL = {"type": "function", "function": {"name": "f"}}
IMPOSSIBLE = {"type": "integer", "minimum": 2, "maximum": 1}


def refusal(endpoint, body, path=CHAT, method="POST", headers=None):
    status, _, answer = endpoint.fetch(method, path, body, headers)
    error = json.loads(answer)["error"]
    assert set(error) == {"message", "type", "param", "code"} and "\n" not in error["message"]
    return status, error


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tools", [TOOL, TOOL]),
        ("tool_choice", "required"),
        ("functions", [TOOL["function"]]),
        ("modalities", ["text", "audio"]),
        ("reasoning_effort", "much"),
        ("reasoning_format", "hidden"),
        ("parallel_tool_calls", "no"),
        ("ignore_eos", True),
        ("messages", None),
        ("messages", []),
        ("messages", "Hello"),
        ("messages", [1, 2]),
        ("messages", [{"role": "narrator", "content": "x"}]),
        ("messages", [{"role": "user", "content": "\ud83d"}]),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("max_tokens", -2),
        ("max_completion_tokens", 0),
        ("n_predict", 0),
        ("repeat_penalty", "high"),
        ("add_generation_prompt", False),
        ("add_special_tokens", "no"),
        ("chat_template_kwargs", ["a"]),
        ("response_format", "json"),
        ("user", ["a"]),
        ("temperature", -1),
        ("temperature", "hot"),
        ("temperature", 10**400),
        ("top_p", 1.5),
        ("seed", 1.5),
        ("n", 0),
        ("n", 17),
        ("stop", [1]),
        ("stop", ["x"] * 65),
        ("stop", "x" * 257),
        ("stop", "\udc00"),
        ("logit_bias", {"the": 1}),
        ("logit_bias", {"259": 1}),
        ("logit_bias", {"\ud800": 1}),
        ("top_logprobs", 2),
        ("stream_options", {"include_usage": "yes"}),
        ("prediction", {"type": "content", "content": [{"type": "image_url"}]}),
        ("prediction", {"type": "content", "content": "\ud800"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": IMPOSSIBLE}}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_is_named_even_for_a_stream(server, name, value):
    status, error = refusal(server, {"messages": HELLO, "stream": True, name: value})
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", name)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("prompt", {"prompt": ""}),
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": [259]}),
        ("prompt", {"prompt": [-1]}),
        ("prompt", {"prompt": ["a", 1]}),
        ("prompt", {"prompt": HELLO}),
        ("prompt", {"prompt": ["a"] * 17}),
        ("suffix", {"suffix": "b"}),
        ("continue_final_message", {"continue_final_message": True}),
        ("best_of", {"best_of": 3}),
        ("suffix", {"echo": True, "logprobs": 0, "suffix": "b"}),
    ],
)
def test_a_bad_completion_field_is_named(server, name, fields):
    status, error = refusal(server, {"prompt": "a", **fields}, "/v1/completions")
    assert (status, error["param"]) == (400, name)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": ', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 200_000, "64 levels"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_body_is_refused(server, body, cause):
    status, error = refusal(server, body)
    assert status == 400 and cause in error["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_by_an_editor_is_read(server, encoding):
    deepest = json.loads("[" * 63 + "]" * 63)
    body = json.dumps({"messages": HELLO, "max_tokens": 24, "a": deepest}).encode(encoding)
    reply = json.loads(server.fetch("POST", CHAT, body)[2])
    assert reply["choices"][0]["message"]["content"] == server.text()


def test_a_large_body_is_refused_whether_declared_or_chunked(server):
    assert refusal(server, None, headers={"Content-Length": str(2**40)})[0] == 413
    assert refusal(server, iter([b" " * 2**20] * 5))[0] == 413


def test_a_prompt_over_the_context_is_refused_with_both_numbers(server):
    with pytest.raises(openai.BadRequestError, match=r"600.*512|512.*600") as caught:
        server.complete("x" * 600)
    assert caught.value.code == "context_length_exceeded"


def test_other_routes_answer_in_the_error_form(server):
    assert refusal(server, {}, "/v1/embeddings")[0] == 404
    assert refusal(server, None, method="GET")[0] == 405


@pytest.mark.parametrize("header", [None, "Bearer sesam", "Bearer sésame", "Basic sesame"])
def test_the_key_guards_all_but_health(plain, header):
    stranger = Endpoint(plain.port, headers={"Authorization": header} if header else None)
    for method, path in [("POST", CHAT), ("GET", "/v1/models"), ("GET", "/metrics")]:
        status, error = refusal(stranger, None, path, method)
        assert (status, error["code"]) == (401, "invalid_api_key")
    assert stranger.fetch("GET", "/health")[0] == plain.fetch("GET", "/v1/models")[0] == 200


def test_only_the_named_origin_is_admitted(plain, server):
    def admitted(endpoint, origin):
        asked = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization, x-stainless-os",
        }
        status, headers, _ = Endpoint(endpoint.port).fetch("OPTIONS", CHAT, headers=asked)
        return status == 200 and headers["access-control-allow-origin"] == origin

    origin = "http://localhost:3000"
    assert admitted(plain, origin)
    assert not admitted(plain, "http://localhost:4000") and not admitted(server, origin)
    status, headers, _ = Endpoint(plain.port).fetch("POST", CHAT, headers={"Origin": origin})
    assert (status, headers["access-control-allow-origin"]) == (401, origin)


def from_page(endpoint, origin, host=None):
    """A POST that a browser sends without a preflight."""
    headers = {"Origin": origin, "Content-Type": "text/plain", **({"Host": host} if host else {})}
    return endpoint.fetch("POST", CHAT, {"messages": HELLO, "max_tokens": 1}, headers)


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        ("https://elsewhere.example", None),
        ("http://elsewhere.example:8000", "elsewhere.example:8000"),  # DNS rebinding
        ("http://localhost.example", "localhost.example"),
        ("http://127.0.0.1.example", "127.0.0.1.example"),
        ("http://localhost:3000", "localhost:8000"),
        ("http://[", "["),
        ("null", None),
        ("", None),
    ],
)
def test_a_foreign_page_is_refused_unless_it_has_the_key(server, plain, origin, host):
    status, _, body = from_page(server, origin, host)
    assert status == 403 and "--cors-origin" in json.loads(body)["error"]["message"]
    assert from_page(plain, origin, host)[0] == 200
    assert from_page(Endpoint(plain.port), origin, host)[0] == 401


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:8000", "[::1]:8000", "192.0.2.7"])
def test_the_servers_own_page_is_admitted(server, host):
    assert from_page(server, f"http://{host}", host)[0] == 200


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/any", "/metrics"])
def test_a_foreign_host_name_is_refused_unless_there_is_a_key(server, plain, path):
    foreign = {"Host": "forerun.example:8000"}
    status, _, body = server.fetch("GET", path, headers=foreign)
    assert status == 403 and b"--api-key" in body and b"--cors-origin" in body
    assert plain.fetch("GET", path, headers=foreign)[0] == 200
    assert server.fetch("GET", path, headers={"Host": "LocalHost:1"})[0] == 200
    assert server.fetch("GET", "/health", headers=foreign)[0] == 200


@pytest.mark.parametrize(
    ("settings", "address", "is_served"),
    [
        ({}, "::1", False),
        ({"cors_origin": ["http://other.example"]}, "127.0.0.1", False),
        ({"cors_origin": ["https://box.example:8443"]}, "127.0.0.1", True),
        ({"host": "box.example"}, "127.0.1.1", True),
        ({"is_exposed": True}, "127.0.0.1", True),
        ({}, "192.0.2.7", True),
    ],
)
def test_a_host_name_is_served_where_the_owner_has_chosen_that(settings, address, is_served):
    scope = {"path": "/metrics", "headers": [(b"host", b"box.example")], "server": (address, 80)}
    assert (AccessCheck(None, Access(**settings), (), None)._refusal(scope) is None) == is_served


@pytest.mark.parametrize(
    ("admitted", "origin", "status"),
    [
        ("https://app.example", "https://app.example", 200),
        ("https://app.example", "https://app.example.org", 403),
        ("https://app.example", "http://app.example", 403),
        ("file://", "file://", 200),
        ("*", "null", 200),
    ],
)
def test_without_a_key_named_origins_are_admitted(admitted, origin, status):
    sent = []

    async def send(message):
        sent.append(message)

    access = Access(cors_origin=[admitted])
    check = AccessCheck(Response(), access, (), lambda _, error: Response("", error.status))
    scope = {"type": "http", "path": CHAT, "headers": [(b"origin", origin.encode())]}
    asyncio.run(check(scope, None, send))
    assert sent[0]["status"] == status


@pytest.mark.parametrize(
    "fields", [{"api_key": ""}, {"api_key": "a\r"}, {"cors_origin": ["http://localhost:3000/"]}]
)
def test_a_key_or_origin_that_could_never_match_is_refused(fields):
    with pytest.raises(ForerunError):
        Access(**fields)


def test_a_taken_port_is_reported_before_the_model_is_looked_for(server, tmp_path):
    command = ["-m", "forerun", "serve", "--model", str(tmp_path), "--port", str(server.port)]
    done = subprocess.run(
        [sys.executable, *command], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert str(server.port) in done.stderr and "--port" in done.stderr
