"""What OpenAI's clients send and expect."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import forerun
from tests.server.harness import CHAT, ENDLESS, EOS, HELLO, streamed_text, user

HELLO_TOKENS = len("user\nHello\nassistant\n") + 3  # a token a byte, and three special ones


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_a_reply_is_the_engines_in_openais_form(server, chat_model):
    with forerun.load(str(chat_model), draft="none", threads=1) as engine:
        expected = engine.generate(HELLO, max_tokens=24)
    status, _, body = server.fetch("POST", CHAT, {"messages": HELLO, "max_tokens": 24})
    reply = ChatCompletion.model_validate_json(body, strict=True)
    (choice,) = reply.choices
    assert (status, choice.message.content, choice.finish_reason) == (200, expected.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        HELLO_TOKENS,
        HELLO_TOKENS + 24,
    )
    assert choice.stats["drafted"] > choice.stats["accepted"] > 0
    assert reply.model == server.client.models.list().data[0].id
    assert reply.model == server.client.models.retrieve("some/name").id


@pytest.mark.parametrize("include_usage", [True, False])
def test_a_stream_joins_to_the_reply_and_has_usage_only_if_asked(server, include_usage):
    options = {"include_usage": include_usage}
    request = {"messages": HELLO, "max_tokens": 24, "stream": True, "stream_options": options}
    _, headers, body = server.fetch("POST", CHAT, request)
    *events, done = [line for line in body.split(b"\n\n") if line.startswith(b"data: ")]
    assert headers["content-type"].startswith("text/event-stream") and done == b"data: [DONE]"
    chunks = [ChatCompletionChunk.model_validate_json(event[6:], strict=True) for event in events]
    if include_usage:
        last = chunks.pop()
        assert last.choices == [] and last.usage.total_tokens == HELLO_TOKENS + 24
    assert all(len(chunk.choices) == 1 and chunk.usage is None for chunk in chunks)
    rest = [None] * (len(chunks) - 1)
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", *rest]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [*rest, "length"]
    assert streamed_text(chunks) == streamed_text(server.chat(stream=True)) == server.text()


def test_an_empty_reply_still_has_a_role_and_a_finish(server):
    fields = {"model": "any", "messages": HELLO, "logit_bias": {str(EOS): 100}}
    with server.client.chat.completions.stream(**fields) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert server.text(**fields) == ""


def test_all_text_parts_reach_the_model_and_an_image_is_refused(server):
    assert server.text(user(parts("one", "two"))) == server.text(user("one\ntwo"))
    assert server.text(user(parts("one", "two"))) != server.text(user("one"))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="image_url"):
        server.chat(user([*parts("see"), image]))


def test_newer_spellings_nulls_and_zeros(server):
    assert server.chat(max_completion_tokens=5).usage.completion_tokens == 5
    system, developer = (
        server.chat([{"role": role, "content": "Be brief."}, *HELLO], logprobs=True).choices[0]
        for role in ("system", "developer")
    )
    assert system.logprobs == developer.logprobs
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsStreaming
    names = {*fields.__annotations__, "top_k", "min_p", "repetition_penalty"}
    nulls = dict.fromkeys(names - {"messages", "max_tokens"})
    assert server.text(extra_body=nulls) == server.text() == server.text(temperature=0)
    seeded = [server.text(temperature=1, seed=seed, **ENDLESS) for seed in (0, 0, -1)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert len({server.text(temperature=1, **ENDLESS) for _ in range(5)}) == 5


@pytest.mark.parametrize(
    "fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=lambda fields: next(iter(fields))
)
def test_each_filter_reaches_the_sampler(server, fields):
    assert server.text(temperature=1.5, extra_body=fields) == server.text()


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_reaches_the_sampler(server, plain, name):
    fields = {"max_tokens": 60, "extra_body": {name: 1.9}}
    assert server.text(**fields) == plain.text(**fields) != server.text(max_tokens=60)


def test_top_k_is_off_at_zero_and_minus_one(server):
    texts = {server.text(temperature=1, seed=4, extra_body={"top_k": k}) for k in (None, 0, -1)}
    assert len(texts) == 1


def test_seeded_choices_differ_repeat_and_count_the_prompt_once(server):
    fields = {"temperature": 1, "seed": 7, **ENDLESS}
    reply = server.chat(n=3, **fields)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3 and texts[0] == server.text(**fields)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (HELLO_TOKENS, 72)
    chunks = list(server.chat(n=3, stream=True, **fields))
    assert [streamed_text(chunks, index) for index in range(3)] == texts


def test_harmless_oddities_are_served(server):
    reply = server.chat(
        model="gpt-4o \U0001f327",
        stop=[f"never {i}" for i in range(64)],
        max_tokens=10**9,
        tools=[],
        tool_choice="auto",
        user="someone",
        extra_body={"colour": {"of": "sky"}},
        **ENDLESS,
    )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_a_stop_string_ends_the_text_before_it(server):
    text = server.text()
    stop = text[10:13]
    (choice,) = server.chat(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert streamed_text(server.chat(stop=[stop], stream=True)) == choice.message.content


def test_logprobs_are_plain_decodings_whole_or_streamed(server, plain):
    fields = {"logprobs": True, "top_logprobs": 3}
    (choice,) = server.chat(**fields).choices
    entries = choice.logprobs.content
    assert len(entries) == 24 and entries == plain.chat(**fields).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        assert len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob
        assert 0 < sum(math.exp(other.logprob) for other in entry.top_logprobs) < 1
    pieces = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **fields)]
    assert [entry for piece in pieces if piece for entry in piece.content] == entries


def test_completions_are_never_templated_and_special_tokens_are_tokens(server):
    reply = server.complete("<|im_start|>a<|endoftext|>b")
    assert reply.usage.prompt_tokens == 4
    assert reply.choices[0].text == server.complete([257, 97, 256, 98]).choices[0].text
    fields = {"logit_bias": {"256": 100}}
    assert server.complete("a", **fields).usage.completion_tokens == 24
    stopped = server.complete("a", stop="<|endoftext|>", **fields)
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 1)


def test_completions_take_several_prompts_echo_and_logprobs(server):
    alone = [server.complete(prompt).choices[0].text for prompt in ("ab", "xyz")]
    reply = server.complete(["ab", "xyz"], n=2, echo=True)
    assert [c.text for c in reply.choices] == 2 * ["ab" + alone[0]] + 2 * ["xyz" + alone[1]]
    assert reply.usage.prompt_tokens == 5
    chunks = server.complete([[97, 98]], echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "ab" + alone[0]
    logprobs = server.complete("ab", logprobs=2).choices[0].logprobs
    assert "".join(logprobs.tokens) == alone[0] and logprobs.text_offset == list(range(2, 26))
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    partial = server.complete("ab", logprobs=0, max_tokens=1, logit_bias={"233": 100})
    assert partial.choices[0].logprobs.tokens == ["bytes:\\xe9"]


def test_an_echoed_prompt_has_the_logprobs_that_it_had_as_a_reply(server):
    written = server.complete("ab", logprobs=2, max_tokens=4).choices[0]
    whole = server.complete("ab", logprobs=2, max_tokens=4, echo=True).choices[0].logprobs
    assert whole.token_logprobs[0] is whole.top_logprobs[0] is None
    assert whole.tokens == ["a", "b", *written.logprobs.tokens]
    assert whole.text_offset == list(range(6))
    reply = server.complete("ab" + written.text, logprobs=2, max_tokens=0, echo=True)
    (read,) = reply.choices
    assert (read.text, read.finish_reason, read.logprobs) == ("ab" + written.text, "length", whole)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 0)
    for prompt, count in ("ab", 0), ("ab", 4), ("a", 0):
        chunks = server.complete(prompt, logprobs=2, max_tokens=count, echo=True, stream=True)
        listed = (chunk.choices[0].logprobs for chunk in chunks)
        streamed = [value for each in listed if each for value in each.token_logprobs]
        assert streamed == whole.token_logprobs[: len(prompt) + count]
    assert server.complete("ab", max_tokens=0).choices[0].text == ""


def test_offsets_in_an_echoed_prompt_count_its_characters(server):
    for prompt, offsets in (
        ("a雨<|im_end|>b", [0, 1, 2, 2, 2, 12]),
        ([EOS, 97, 98], [0, 0, 1]),  # whose echo is "ab"
    ):
        reply = server.complete(prompt, logprobs=0, max_tokens=0, echo=True)
        assert reply.choices[0].logprobs.text_offset == offsets


def test_a_prediction_changes_the_counts_and_never_the_text(server):
    text = server.text(max_tokens=60)

    def counts(content):
        reply = server.chat(max_tokens=60, prediction={"type": "content", "content": content})
        assert reply.choices[0].message.content == text
        details = reply.usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    assert counts(text)[0] >= 30 and counts(parts(text[:9], text[9:]))[0] >= 30
    assert counts(text[:20] + "\t\t\t" + text[25:])[0] >= 25  # realigned after the edit
    assert counts("\t" * 40)[0] == 0
    assert counts("") == (0, 0)  # though the other drafters' guesses were accepted


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool
    legs: int = pydantic.Field(ge=0, le=8)


@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "seed": 3}], ids=["greedy", "seeded"])
def test_a_schema_is_kept_to_with_speculation_on(server, plain, fields):
    drafted, expected = (
        endpoint.client.chat.completions.parse(
            model="any", messages=HELLO, response_format=Pet, **fields
        ).choices[0]
        for endpoint in (server, plain)
    )
    assert isinstance(drafted.message.parsed, Pet) and drafted.finish_reason == "stop"
    assert drafted.message.content == expected.message.content and drafted.stats["accepted"] > 0


def test_json_object(server):
    bias = {str(ord(char)): 6 for char in '"}'}
    text = server.text(response_format={"type": "json_object"}, max_tokens=400, logit_bias=bias)
    assert isinstance(json.loads(text), dict)


def test_replies_are_the_same_alone_among_eight_and_with_a_warm_prefix(server, plain):
    def ask(endpoint, i):
        sampling = {"temperature": 1, "seed": i} if i % 2 else {}
        return endpoint.chat(user(f"{i} is my number. " * (i + 4)), max_tokens=80, **sampling)

    def texts(replies):
        return [reply.choices[0].message.content for reply in replies]

    alone = [ask(plain, i) for i in range(8)]
    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(ask, [server] * 8, range(8)))
    warm = [ask(server, i) for i in range(8)]
    assert texts(alone) == texts(together) == texts(warm) and len(set(texts(alone))) == 8
    for unshared, cold, reply in zip(alone, together, warm, strict=True):
        cached = [r.usage.prompt_tokens_details.cached_tokens for r in (unshared, cold, reply)]
        assert cached[0] == 0 and cached[1] < 10 and cached[2] > reply.usage.prompt_tokens / 2
        stats = cold.choices[0].stats
        assert stats["drafted"] > stats["accepted"] > 0


def test_metrics_count_what_the_reply_reports(server):
    before = server.metrics()
    stats = server.chat(user("Count this."), max_tokens=60).choices[0].stats
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    for name in ("drafted", "accepted"):
        by_position = [grown[key] for key in grown if f"{name}_tokens_by_position_total" in key]
        assert grown[f"{name}_tokens_total"] == sum(by_position) == stats[name] > 0
    assert 0 < grown["drafts_total"] <= grown["target_passes_total"] == stats["target_passes"]
    assert (grown["completion_tokens_total"], grown["replies_total:length"]) == (60, 1)
    assert grown["time_to_first_token_seconds_count"] == 1
    assert grown["time_per_token_seconds_sum"] == pytest.approx(stats["decode_s"] / 59)


def test_prompts_are_not_logged(server):
    server.chat(user("a private matter"))
    with pytest.raises(openai.BadRequestError):
        server.chat(user("a private matter" * 100))
    assert "private" not in server.log.read_text()
