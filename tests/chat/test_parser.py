"""From a reply's tokens to its reasoning, content and calls."""

from functools import cache
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.chat.formats import known_formats, recognise
from forerun.chat.parser import Kind
from tests.cases import slow_but
from tests.chat.reading import Model, shared
from tests.chat.samples import OPENS_THINKING, PARIS, QWEN, SAMPLES, TOOLS

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


@cache
def with_tools(name):
    model = shared(name)
    return model, model.request(tools=TOOLS)


def test_the_samples_cover_every_way_to_write_a_call():
    found = {recognise(Model(name).codec)[0].frames for name in SAMPLES}
    assert found == {format.frames for format in known_formats()}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_is_read_and_allowed(name):
    model, request = with_tools(name)
    sample = model.sample
    assert model.split(sample.reply, request) == (sample.reasoning, sample.content, [*sample.calls])
    assert model.allows(sample.reply, request)
    assert not request.warnings


@pytest.mark.parametrize("name", slow_but(["json, with tags in pieces", "gpt-oss"], SAMPLES))
@seeded
@given(st.data())
def test_any_chunking_gives_the_same_parts_and_loses_nothing(name, data):
    """A token may hold any stretch of text, so the cuts fall anywhere. Some replies are mangled."""
    model, request = with_tools(name)
    parser, start = request.reading.parser, request.reading.start
    whole = parser.marks.mark(model.sample.reply)
    places = st.integers(0, len(whole))
    spans = data.draw(st.just([(0, None)]) | st.lists(st.tuples(places, places), max_size=5))
    text = "".join(whole[first:end] for first, end in spans)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=30)) | {0, len(text)})

    def parts(chunks):
        place, pieces = start, []
        for chunk in chunks:
            place, more = parser.feed(place, chunk)
            pieces += more
        pieces += parser.finish(place)
        assert "".join(piece.text for piece in pieces) == text
        runs = groupby((p for p in pieces if p.kind is not Kind.MARKUP), lambda p: p.kind)
        texts = [(kind, "".join(piece.text for piece in run)) for kind, run in runs]
        return texts, [call for piece in pieces for call in piece.calls]

    assert parts(text[a:b] for a, b in pairwise(cuts)) == parts([text]) == parts(text)


@pytest.mark.parametrize("name", slow_but(["json", "xml", "gpt-oss"], SAMPLES))
def test_a_reply_that_is_cut_anywhere_keeps_its_words(name):
    model, request = with_tools(name)
    ids = model.ids(model.sample.reply)
    for end in range(len(ids)):
        reasoning, content, calls = model.split(ids[:end], request)
        assert calls == list(model.sample.calls[: len(calls)])
        for word in ("Hm.", "On it.", "Paris", "Oslo"):
            assert (word in model.codec.decode(ids[:end])) == (
                word in f"{reasoning}{content}{calls}"
            )


@pytest.mark.parametrize(
    "reply",
    [
        CALL.replace("weather", "wealth"),
        CALL.replace('{"city": "Paris"}', '["Paris"]'),
        CALL.replace('"Paris"', "NaN"),
        CALL.replace('"Paris"', r'"\ud800"'),
        CALL.replace('"Paris"', "[" * 2000),
        CALL.replace("}}", "}"),
        CALL[:-5],
        "A < b, <tool and <think> are text.",
    ],
    ids=lambda reply: reply[-40:],
)
def test_what_is_not_a_whole_call_is_text(reply):
    model, request = with_tools("json, with tags in pieces")
    assert model.split(reply, request) == ("", reply, [])


def test_a_string_may_spell_the_closing_tag():
    model, request = with_tools("json, with tags in pieces")
    assert model.split(CALL.replace("Paris", "}}</tool_call>"), request)[2] == [
        ("weather", {"city": "}}</tool_call>"})
    ]


def test_ordinary_tokens_cannot_spell_a_special_one():
    model, request = with_tools("ministral")
    text = '[TOOL_CALLS]weather[ARGS]{"city": "Paris"}'
    assert model.split(list(text.encode()), request) == ("", text, [])


def test_json_that_names_no_tool_is_llamas_answer():
    model, request = with_tools("llama 3")
    answer = '{"name": "Paris", "parameters": {}}'
    assert model.split(answer, request) == ("", answer, [])
    assert model.allows(answer, request)


def test_a_call_inside_the_reasoning_is_only_a_thought():
    model, request = with_tools("json")
    assert model.split(f"<think>{CALL}</think>No.", request) == (CALL, "No.", [])


@pytest.mark.parametrize("name", ["ministral", "gemma 4", "gpt-oss, final"])
def test_reasoning_in_special_tokens_is_apart_without_being_asked(name):
    model = Model(name)
    request = model.request()
    assert request.reading.apart
    reasoning, content, _ = model.split(model.sample.reply, request)
    assert (reasoning, content[:6]) == ("Hm.", "On it.")


def test_reasoning_that_is_closed_twice():
    model, request = with_tools("json")
    assert model.split("<think>Hm.</think>\n</think>No </think>", request) == (
        "Hm.",
        "No </think>",
        [],
    )


def test_reasoning_that_the_prompt_opened():
    model = Model(template=OPENS_THINKING)
    request = model.request(tools=TOOLS)
    assert model.split(f"Hm.\n</think>\n\n{CALL}", request) == ("Hm.", "", [PARIS])
    assert model.split("Hm, and", request) == ("Hm, and", "", [])


def test_stops_cut_neither_the_reasoning_nor_a_call():
    model = Model(template=QWEN)
    request = model.request(tools=TOOLS, stop=["Paris"])
    reply = f"<think>Paris?</think>{CALL}\nIn Paris it is."
    assert model.split(reply, request) == ("Paris?", "In ", [PARIS])


def test_text_is_released_as_soon_as_no_tag_can_claim_it():
    model, request = with_tools("json, with tags in pieces")
    stream = request.open_stream(model.codec)
    released = [stream.push(token)[0] for token in model.ids("a <tox")]
    assert released == ["a", "", "", "", "", " <tox"]
