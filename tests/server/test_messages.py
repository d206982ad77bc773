"""Anthropic's Messages API, through the official client."""

from itertools import groupby

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.chat import agent as script
from tests.chat.samples import OSLO, PARIS, TOOLS
from tests.server.harness import Endpoint, user

INPUT_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in (tool["function"] for tool in TOOLS)
]
USUAL = {"model": "any", "max_tokens": 300}


def whole(server, messages, **fields):
    raw = server.anthropic.messages.with_raw_response.create(messages=messages, **USUAL | fields)
    assert "x-forerun-warning" not in raw.headers
    return Message.model_validate_json(raw.http_response.content)


def streamed(server, messages, **fields):
    with server.anthropic.messages.stream(messages=messages, **USUAL | fields) as stream:
        return stream.get_final_message()


both = pytest.mark.parametrize("ask", [whole, streamed])


def system(*texts):
    return [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts
    ]


@both
def test_a_round_trip_reuses_its_prefix_though_a_header_changes(agent_server, ask):
    def turn(number):
        header = f"x-anthropic-billing-header: cc_version=2; cch={number};"
        return ask(agent_server, messages, tools=INPUT_TOOLS, system=system(header, ask.__name__))

    messages = user(script.TRIP)
    first = turn(1)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "On it.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [PARIS, OSLO]

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": result}
        for call, result in zip(calls, script.RESULTS, strict=True)
    ]
    messages += [{"role": "assistant", "content": first.content}, *user(results)]
    second, usage = turn(2), first.usage
    assert (second.content[-1].text, second.stop_reason) == ("All set. END of story.", "end_turn")
    before = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    assert second.usage.cache_read_input_tokens == before - 1


def test_a_stream_has_its_events_in_order(agent_server):
    stream = agent_server.anthropic.messages.create(
        messages=user(script.TRIP), tools=INPUT_TOOLS, stream=True, **USUAL
    )
    every = [TypeAdapter(RawMessageStreamEvent).validate_python(e.to_dict()) for e in stream]
    steps = (
        (e.index, e.delta.type if e.type == "content_block_delta" else e.type) for e in every[1:-2]
    )
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], *[["input_json_delta"]] * 2]
    assert [step for step, _ in groupby(steps)] == [
        (index, kind)
        for index, kinds in enumerate(deltas)
        for kind in ("content_block_start", *kinds, "content_block_stop")
    ]
    outer = [event.type for event in (every[0], *every[-2:])]
    assert outer == ["message_start", "message_delta", "message_stop"]


@both
def test_an_assistants_last_message_is_continued(agent_server, ask):
    message = ask(agent_server, [*user("Where?"), {"role": "assistant", "content": script.BEGUN}])
    assert [block.text for block in message.content] == [" Rome."]


@both
def test_stop_reasons(agent_server, ask):
    stopped = ask(agent_server, user(script.FACT), stop_sequences=["city"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "city")
    assert (stopped.content[0].thinking, stopped.content[1].text) == (script.THOUGHT, '{"')
    assert ask(agent_server, user(script.FACT), max_tokens=5).stop_reason == "max_tokens"


def test_thinking_is_switched_off_or_given_a_budget(agent_server):
    quick = whole(agent_server, user(script.FACT), thinking={"type": "disabled"})
    assert [block.text for block in quick.content] == ["Rome, at once."]
    brief = {"type": "enabled", "budget_tokens": 6}
    assert whole(agent_server, user(script.FACT), thinking=brief).content[0].thinking == "Is it"


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "auto"}, ["weather", "book"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "tool", "name": "weather_map"}, ["weather_map"]),
        ({"type": "none"}, []),
    ],
    ids=str,
)
def test_the_choice_of_tools(agent_server, choice, names):
    message = whole(agent_server, user(script.TRIP), tools=INPUT_TOOLS, tool_choice=choice)
    assert [block.name for block in message.content if block.type == "tool_use"] == names


def test_any_tool_means_a_call_where_there_would_be_none(agent_server):
    fields = {
        "tools": INPUT_TOOLS[2:],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    }
    assert whole(agent_server, user(script.FACT), **fields).content[1].name == "weather_map"


def test_counting_agrees_with_a_reply_and_goes_past_the_context(agent_server):
    def count(text, **fields):
        counter = agent_server.anthropic.messages.count_tokens
        return counter(model="any", messages=user(text), **fields).input_tokens

    fields = {"tools": INPUT_TOOLS, "system": "Be brief."}
    usage = whole(agent_server, user(script.TRIP), max_tokens=1, **fields).usage
    assert count(script.TRIP, **fields) == usage.input_tokens + usage.cache_read_input_tokens
    assert count("a" * 10_001) == count("a") + 10_000


@pytest.mark.parametrize(
    ("messages", "fields", "cause"),
    [
        (user([{"type": "image", "source": {}}]), {}, "send only text"),
        (user("a"), {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        (user("a"), {"max_tokens": 0}, "max_tokens"),
        (user("a"), {"stop_sequences": ["a"] * 65}, "stop_sequences is limited to 64"),
        (user("a"), {"output_config": {"effort": "much"}}, "output_config.effort must be"),
        (user("a"), {"tools": INPUT_TOOLS, "tool_choice": {"type": "tool"}}, "one of the tools"),
        (user("a" * 9000), {}, "prompt is too long"),
        ([{"role": "tool", "content": "a"}], {}, "use user or assistant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_have_anthropics_form(agent_server, messages, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        streamed(agent_server, messages, **fields)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "invalid_request_error"


def test_a_wrong_key_is_refused_in_that_form(agent_server):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        whole(Endpoint(agent_server.port, "wrong"), user("a"))
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"


def test_a_reply_that_fails_ends_its_stream_with_an_error(agent_server):
    void = {"$ref": "#/$defs/void"}
    schema = {"$defs": {"void": void}, "type": "array", "items": void, "minItems": 1}
    config = {"format": {"type": "json_schema", "schema": schema}}
    with pytest.raises(anthropic.APIStatusError, match="no way to go on"):
        streamed(agent_server, user(script.FACT), output_config=config)
