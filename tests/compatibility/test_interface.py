"""A program written for 0.1.0: its Python names, commands, flags and routes."""

import json
import re
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

import forerun
from forerun import theory

CHAT = [{"role": "user", "content": "3 cats"}]
TEXT = "qVeeO):){6R6"  # the target's greedy reply to that
MODEL = {
    "gamma": 2,
    "dtype": "f32",
    "draft_dtype": "q8",
    "backend": "native",
    "device": "cpu",
    "context": 128,
}
SAMPLING = {
    "temperature": 0.7,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "seed": 1,
    "stop": "never",
}
STATS = {
    *("prompt_tokens", "completion_tokens", "cached_tokens", "first_token_s", "decode_s"),
    *("target_passes", "drafted", "accepted"),
    *("accepted_prediction_tokens", "rejected_prediction_tokens"),
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}


def flags(options):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())


MODEL_FLAGS = f"--model target --draft ./draft --threads 1 --trust-remote-code {flags(MODEL)}"
REPLY_FLAGS = f"{flags(SAMPLING)} --max-tokens 8 --logit-bias 65=1 --system Hi --template-arg a=1"


class Echo:
    def propose(self, token_ids, max_tokens):
        return [token_ids[-1]] * max_tokens


@pytest.fixture
def engine():
    with forerun.load(
        model="target", tokenizer=None, draft="./draft", threads=1, trust_remote_code=False, **MODEL
    ) as engine:
        yield engine


def test_the_engine(engine):
    reply = engine.generate(prompt="3 cats", max_tokens=12, logprobs=2, prediction=TEXT)
    assert isinstance(engine, forerun.Engine) and isinstance(reply, forerun.Reply)
    assert (reply.text, reply.finish_reason, len(reply.token_ids)) == (TEXT, "length", 12)
    assert all(getattr(reply.stats, name) >= 0 for name in STATS)
    first = reply.logprobs[0]
    assert (first.token_id, first.text, len(first.top)) == (reply.token_ids[0], TEXT[0], 2)
    assert first.logprob < 0

    chunks = list(engine.stream(prompt=CHAT, max_tokens=12))
    assert isinstance(chunks[0], forerun.Chunk) and chunks[-1].reply.text == TEXT
    assert "".join(chunk.text for chunk in chunks) == TEXT
    assert [token for chunk in chunks for token in chunk.token_ids] == reply.token_ids

    results = dict(engine.generate_many(prompts=[reply.prompt_token_ids, []], max_tokens=12))
    assert results[0].text == TEXT and isinstance(results[1], forerun.ForerunError)
    assert engine.generate("x", raw=True, max_tokens=1).prompt_token_ids == [ord("x")]
    assert engine.generate("x", response_format=SCHEMA).text.strip() == "7"
    with pytest.raises(TypeError):
        engine.generate("x", temprature=1)
    engine.close()
    with pytest.raises(forerun.ForerunError):
        engine.generate("x")


@pytest.mark.parametrize(
    "draft", ["auto", "none", "quantized", "skip", "skip:1", Path("heads"), [Echo(), "lookup"]]
)
def test_every_kind_of_draft(draft):
    assert callable(forerun.Drafter.propose)
    with forerun.load(Path("target"), draft=draft, gamma="auto", threads=1) as engine:
        assert engine.generate(CHAT, max_tokens=12).text == TEXT


def test_theory():
    p, q = [0.5, 0.5], [0.25, 0.75]
    assert theory.acceptance_rate(p=p, q=q) == 0.75
    assert list(theory.residual(p=p, q=q)) == [1, 0]
    assert list(theory.accepted_length_pmf(alpha=0.5, gamma=1)) == [0.5, 0.5]
    assert theory.expected_tokens(alpha=0.5, gamma=1) == pytest.approx(1.5)
    assert theory.speedup(alpha=0.5, gamma=1, cost_ratio=0.5) == pytest.approx(1)
    assert theory.best_gamma(alpha=0.7, cost_ratio=0.1, max_gamma=3) == 3
    assert theory.operations(alpha=0.5, gamma=1, ops_ratio=1) == pytest.approx(2)


def test_generate_and_chat(command, engine, monkeypatch):
    options = {"logit_bias": {65: 1}, "system": "Hi", "template_args": {"a": 1}, **SAMPLING}
    expected = engine.generate("cats", max_tokens=8, **options)
    reply = json.loads(command(f"generate cats --json {MODEL_FLAGS} {REPLY_FLAGS}").out)
    for name in "text", "token_ids", "prompt_token_ids", "finish_reason":
        assert reply[name] == getattr(expected, name)
    assert reply["stats"].keys() >= STATS
    assert command(f"chat {MODEL_FLAGS} {REPLY_FLAGS}", "cats\n").out == f"{expected.text}\n"

    Path("prompt").write_text("3 cats\n", encoding="utf-16")
    Path("released_plugin.py").write_text(f"from {__name__} import Echo")
    monkeypatch.setattr(sys, "path", [*sys.path])  # a plug-in adds the current folder
    for args in "", "-", "--prompt-file prompt --prediction-file prompt":
        line = f"generate --model target --draft py:released_plugin:Echo --max-tokens 12 {args}"
        assert command(line, "3 cats\n").out == f"{TEXT}\n"


def test_the_commands_that_measure(command):
    def keys(line):
        return json.loads(command(f"{line} --json").out).keys()

    bench = f"bench {MODEL_FLAGS} {REPLY_FLAGS} --prompts prompts.txt --compare-gamma 1"
    assert keys(f"{bench} --no-pass-costs") >= {"speculative", "fixed_gammas", "pass_costs"}
    assert keys("theory --alpha 0.7 --cost-ratio 0.1 --gamma 5") >= {"rates", "memory"}
    simulate = "simulate --vocab-size 5 --draft-scale 0.7 --gamma 2 --samples 99 --seed 1"
    assert keys(simulate) >= {"acceptance_rate", "tokens_per_round", "output", "direct"}


_MODEL = "model gamma dtype backend device threads context trust-remote-code"
_DRAFT = f"{_MODEL} draft draft-dtype"
_PROMPT = "max-tokens system template-arg"
_REPLY = f"{_PROMPT} logit-bias {' '.join(SAMPLING).replace('_', '-')}"
_TRAIN = f"{_PROMPT} raw prompts out minutes epochs learning-rate holdout data json"
RELEASED_FLAGS = {
    "generate": f"{_DRAFT} {_REPLY} raw prompt-file prediction-file json show-drafts",
    "chat": f"{_DRAFT} {_REPLY} show-drafts",
    "serve": f"{_DRAFT} host port api-key cors-origin share-prefixes no-share-prefixes "
    "share-replies no-share-replies",
    "bench": f"{_DRAFT} {_REPLY} raw prompts compare-gamma no-pass-costs only-pass-costs json plot",
    "verify": f"{_DRAFT} {_REPLY} raw samples json plot",
    "theory": "alpha gamma cost-ratio model parameters layers kv-width bytes-per-weight bandwidth "
    "flops batch context json plot",
    "simulate": "vocab-size draft-scale gamma samples seed json plot",
    "train distill": f"{_DRAFT} {_TRAIN} loss",
    "train medusa": f"{_MODEL} {_TRAIN} heads",
}


@pytest.mark.parametrize("name", RELEASED_FLAGS)
def test_no_flag_is_gone(command, name):
    offered = re.findall(r"(?:^  | / )--([a-z-]+)", command(f"{name} --help").out, re.MULTILINE)
    assert set(offered) >= set(RELEASED_FLAGS[name].split())


@pytest.fixture
def ask():
    """Sends a request to `forerun serve`, and returns the status and the body."""
    line = (
        f"-m forerun serve {MODEL_FLAGS} --host 127.0.0.1 --port 0 --api-key secret "
        "--cors-origin http://localhost:3000 --no-share-prefixes --share-replies"
    )

    def ask(route, body=None, key="secret"):
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        with closing(HTTPConnection("127.0.0.1", int(found[1]), timeout=60)) as connection:
            connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    with subprocess.Popen(
        [sys.executable, *line.split()], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            for notice in server.stderr:
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", notice):
                    break
            assert found, notice
            yield ask
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_the_routes(ask):
    def answer(route, body=None):
        status, text = ask(route, body)
        assert status == 200, text
        return json.loads(text)

    assert ask("/health", key=None)[0] == 200
    assert [ask("/v1/models", key=key)[0] for key in (None, "wrong")] == [401, 401]
    assert answer("/v1/models")["data"][0]["max_model_len"] == 128

    route, chat = "/v1/chat/completions", {"model": "any", "messages": CHAT, "max_tokens": 12}
    extras = {"logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"a": 1}}
    reply = answer(route, chat | extras | {"prediction": {"type": "content", "content": TEXT}})
    (choice,), usage = reply["choices"], reply["usage"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (TEXT, "length")
    assert choice["stats"].keys() >= STATS and len(choice["logprobs"]["content"]) == 12
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] >= 0

    stream = {"stream": True, "stream_options": {"include_usage": True}}
    *events, end = re.findall(r"^data: (.+)", ask(route, chat | stream)[1], re.MULTILINE)
    *chunks, last = map(json.loads, events)
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == TEXT
    assert (last["usage"]["completion_tokens"], end) == (12, "[DONE]")

    reply = answer(route, chat | {"response_format": SCHEMA, "max_completion_tokens": 60})
    assert reply["choices"][0]["message"]["content"].strip() == "7"
    body = {"prompt": ["ab", [99]], "n": 2, "echo": True, "max_tokens": 4, "logit_bias": {"65": 1}}
    choices = answer("/v1/completions", body | SAMPLING)["choices"]
    assert [choice["text"][0] for choice in choices] == ["a", "a", "c", "c"]

    status, text = ask("/v1/completions", {"prompt": "x" * 200})
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    metrics = (
        "queue_length running replies_total refusals_total prompt_tokens_total cached_tokens_total "
        "completion_tokens_total target_passes_total drafts_total drafted_tokens_total "
        "accepted_tokens_total drafted_tokens_by_position_total accepted_tokens_by_position_total "
        "time_to_first_token_seconds time_per_token_seconds"
    )
    assert set(re.findall(r"# TYPE forerun_(\w+)", ask("/metrics")[1])) >= set(metrics.split())


def test_a_model_that_the_caller_holds():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("target")
    tokenizer = transformers.AutoTokenizer.from_pretrained("target")
    with forerun.load(model, tokenizer, draft="lookup") as engine:
        assert engine.generate(CHAT, max_tokens=12).text == TEXT


def test_the_arguments_of_the_ray_application():
    serve = pytest.importorskip("ray.serve")
    from forerun.server.ray import build

    args = {
        **MODEL,
        "model": "target",
        "draft": ["./draft", "lookup"],
        "trust_remote_code": False,
        "share_prefixes": False,
        "share_replies": True,
        "cors_origin": ["http://localhost:3000"],
        "api_key": "secret",
    }
    assert isinstance(build(args), serve.Application)  # no cluster is started
