"""A checkpoint's `response_template` describes a format that Forerun has no file for."""

import pytest

from tests.chat.reading import Model
from tests.chat.samples import PARIS, TOOLS, chatml

TEMPLATE = chatml("{{ c.name }}")
THINKING = {"thinking": {"open": "<plan>", "close": "</plan>"}}


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        (
            {"open": "<do>", "close": "</do>", "content": "json"},
            '<do>{"name": "weather", "arguments": {"city": "Paris"}}</do>',
        ),
        (
            {"open_pattern": r"\s*<do (?P<name>\w+)>", "close": "</do>", "content": "json"},
            '\n<do weather>{"city": "Paris"}</do>',
        ),
        (
            {
                "open_pattern": r"<do (?P<name>[^>]+)>",
                "close_pattern": r"\s*</do>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<in (?P<key>\w+)>\s*(?P<value>.*?)\s*</in>"},
            },
            "<do weather>\n<in city>\nParis\n</in>\n</do>",
        ),
    ],
)
def test_calls_are_read_and_held_as_it_says(field, reply):
    model = Model("json", TEMPLATE, {"fields": THINKING | {"tool_calls": field}})
    request, reply = model.request(tools=TOOLS), f"<plan>Hm.</plan>On it.{reply}"
    assert model.split(reply, request) == ("Hm.", "On it.", [PARIS])
    assert model.allows(reply, request)
    assert not model.allows(reply.replace("city", "town"), request)
    assert not request.warnings


@pytest.mark.parametrize(
    ("name", "model_type"), [("json", "qwen3"), ("xml", "qwen3_5"), ("gemma 4", "gemma4")]
)
def test_those_of_transformers_agree_with_our_formats(caplog, name, model_type):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as known

    model = Model(name, TEMPLATE, next(t for types, t in known.items() if model_type in types))
    sample, request = model.sample, model.request(tools=TOOLS)
    assert model.split(sample.reply, request) == (sample.reasoning, sample.content, [*sample.calls])
    assert model.allows(sample.reply, request)
    assert not caplog.text


@pytest.mark.parametrize(
    "template",
    [
        "text",
        {"fields": []},
        {"version": 2, "fields": {}},
        {"fields": {"tool_calls": {"open_pattern": "(a|b)+", "content": "json"}}},
        {"fields": {"tool_calls": {"open": "<do>", "content": "yaml"}}},
    ],
    ids=str,
)
def test_one_that_cannot_be_used_is_named_and_the_chat_template_decides(caplog, template):
    model = Model("json", None, template)
    assert model.split(model.sample.reply, model.request(tools=TOOLS))[2] == [*model.sample.calls]
    assert "response_template of json is not used" in caplog.text
