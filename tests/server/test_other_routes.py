"""Tokens, infill, the chat page's routes, paths without /v1, and the defaults that flags set."""

import json

import openai
import pytest

from tests.chat import agent as script
from tests.chat.samples import QWEN
from tests.server.harness import HELLO, serve, user
from tests.tiny import SPECIAL_TOKENS, byte_tokenizer, make_checkpoint


def post(server, path, **body):
    status, _, answer = server.fetch("POST", path, body)
    assert status == 200, answer
    return json.loads(answer)


@pytest.mark.parametrize("key", ["content", "prompt"])  # llama.cpp's and vLLM's
@pytest.mark.parametrize("text", ["é<|im_end|>", ""])
def test_text_to_tokens_and_back(plain, key, text):
    answer = post(plain, "/tokenize", **{key: text})
    assert answer["tokens"] == ([195, 169, 258] if text else [])
    assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 512)
    assert post(plain, "/detokenize", tokens=answer["tokens"])[key] == text


def test_pieces_and_chats_are_tokenised(plain):
    assert post(plain, "/tokenize", content="aé", with_pieces=True)["tokens"] == [
        {"id": 97, "piece": "a"},
        {"id": 195, "piece": [195]},
        {"id": 169, "piece": [169]},
    ]
    assert post(plain, "/tokenize", messages=HELLO)["count"] == plain.chat().usage.prompt_tokens


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"content": "a", "prompt": "b"}),
        ("/tokenize", {"content": "\ud800"}),
        ("/tokenize", {"content": "a" * 300_000}),
        ("/detokenize", {"tokens": [259]}),
        ("/detokenize", {"tokens": "a"}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_tokens_and_texts(plain, path, body):
    assert plain.fetch("POST", path, body)[0] == 400


def test_every_route_answers_without_v1_and_still_wants_the_key(plain):
    bodies = {
        "/chat/completions": {"messages": HELLO, "max_tokens": 1},
        "/completions": {"prompt": "a", "max_tokens": 1},
        "/responses": {"input": "a", "max_output_tokens": 1},
        "/messages": {"messages": HELLO, "max_tokens": 1},
        "/messages/count_tokens": {"messages": HELLO},
        "/tokenize": {"content": "a"},
        "/detokenize": {"tokens": []},
        "/models": None,
    }
    for path, body in bodies.items():
        method = "POST" if body else "GET"
        for prefix in ("", "/v1"):
            assert plain.fetch(method, prefix + path, body)[0] == 200
            assert plain.fetch(method, prefix + path, body, {"Authorization": "Bearer x"})[0] == 401


def test_only_the_pages_own_files_need_no_key(plain):
    anonymous = {"Authorization": ""}
    status, headers, _ = plain.fetch("GET", "/page/main.js", headers=anonymous)
    assert status == 200 and "default-src 'none'" in headers["content-security-policy"]
    assert plain.fetch("POST", "/page/reply", {"messages": user("a")}, anonymous)[0] == 401
    assert plain.fetch("GET", "/page/../metrics", headers=anonymous)[0] == 401
    assert plain.fetch("GET", "/page/../app.py")[0] == 404


@pytest.mark.parametrize("is_plain", [False, True])
def test_the_pages_reply_has_the_apis_text_and_each_tokens_origin(server, is_plain):
    expected = server.text(max_tokens=None)  # which leaves a prefix that must not be used
    ask = {"messages": HELLO, "plain": is_plain, "cold": True}
    lines = server.fetch("POST", "/page/reply", ask)[2].splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    tokens = [token for event in events for token in event["tokens"]]
    assert "".join(token["content"] for token in tokens) == expected
    assert ({token["origin"] for token in tokens} == {"plain"}) == is_plain
    assert events[-1]["stats"]["cached_tokens"] == 0


def test_a_suffix(tmp_path, plain):
    marks = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    model = make_checkpoint(tmp_path / "m", tokenizer=byte_tokenizer([*SPECIAL_TOKENS, *marks]))
    with serve(tmp_path, model) as server:
        filled = server.complete("def f(", suffix="):")
        assert (
            filled.choices[0].text
            == server.complete([259, *b"def f(", 260, *b"):", 261]).choices[0].text
        )
    with pytest.raises(openai.BadRequestError, match="fill-in-the-middle"):
        plain.complete("def f(", suffix="):")


@pytest.mark.slow
def test_flags_set_what_a_request_leaves_out(tmp_path, agent):
    (template := tmp_path / "own.jinja").write_text("{{ mood }}:" + QWEN, encoding="utf-8-sig")
    flags = [
        *("--alias", "planner", "--chat-template", template, "--template-arg", "mood=calm"),
        *("--system", "Be brief.", "--reasoning", "separate", "--max-tokens", 7),
    ]
    with serve(tmp_path, agent, *flags) as server:

        def prompt(messages, **fields):
            tokens = post(server, "/tokenize", messages=messages, **fields)["tokens"]
            return post(server, "/detokenize", tokens=tokens)["content"]

        assert prompt(HELLO).startswith("calm:<|im_start|>system\nBe brief.<|im_end|>")
        own = [{"role": "system", "content": "Ramble."}, *HELLO]
        assert prompt(own, chat_template_kwargs={"mood": 1}).startswith("1:<|im_start|>system\nRa")

        assert [model.id for model in server.client.models.list()] == ["planner"]
        chat = server.chat(user(script.FACT), max_tokens=None)
        assert (chat.model, chat.choices[0].message.reasoning_content) == ("planner", "Is it")
        assert server.text(user(script.FACT), max_tokens=99) == script.JSON_ANSWER
        response = server.client.responses.create(model="any", input=script.FACT)
        assert (response.model, response.usage.total_tokens) == ("planner", chat.usage.total_tokens)
        assert server.complete("a", max_tokens=None).usage.prompt_tokens == 1
