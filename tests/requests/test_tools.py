"""Tools and reasoning through the engine, on weights that write scripted replies."""

import json
from functools import partial

import pytest

import forerun
from tests.cases import slow_but
from tests.chat import agent as script
from tests.chat.samples import DROPS_CALLS, OPENS_THINKING, OSLO, PARIS, STRING, TOOLS, read, tool
from tests.drafting import Oracle, assert_all_origins, finish, outcome
from tests.tiny import CHATML, SPECIAL_TOKENS, byte_tokenizer, make_checkpoint

CITY = {"type": "object", "properties": {"city": STRING}, "required": ["city"]}
AS_CITY = {"type": "json_schema", "json_schema": {"schema": CITY}}


class Knows:
    """Guesses a whole reply rightly."""

    def __init__(self, reply):
        self._tokens = reply.prompt_token_ids + reply.token_ids

    def propose(self, token_ids, max_tokens):
        return self._tokens[len(token_ids) :][:max_tokens]


@pytest.fixture(scope="module")
def plain(agent):
    with forerun.load(agent, draft=None, threads=1) as engine:
        yield engine


def parts(reply):
    return reply.reasoning, reply.content, read(reply.tool_calls), reply.finish_reason


def test_a_round_trip(plain):
    messages = [{"role": "user", "content": script.TRIP}]
    first = plain.generate(messages, tools=TOOLS)
    assert parts(first) == ("Hm.", "On it.", [PARIS, OSLO], "tool_calls")
    assert first.text == script.CALLS
    turn = {"content": first.content, "reasoning": first.reasoning, "tool_calls": first.tool_calls}
    messages.append({"role": "assistant", **turn})
    for call, result in zip(first.tool_calls, script.RESULTS, strict=True):
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    second = plain.generate(messages, tools=TOOLS)
    assert parts(second) == ("Both worked.", "All set. END of story.", [], "stop")
    assert second.stats.cached_tokens == len(first.prompt_token_ids + first.token_ids) - 1


@pytest.mark.parametrize(
    ("template", "prompt"),
    [(DROPS_CALLS, script.LOOSE), (CHATML, script.TWICE)],
    ids=["own format", "plain prompt"],
)
def test_the_next_turn_reuses_a_reply_however_it_was_spaced(agent, template, prompt):
    def answer(engine, **changes):
        turn = {key: getattr(first, key) for key in ("content", "reasoning", "tool_calls")}
        messages = [
            {"role": "user", "content": prompt},
            {"role": "assistant", **turn, **changes},
            {"role": "tool", "content": "Done."},
        ]
        return engine.generate(messages, tools=tools, max_tokens=1)

    tools = [tool("a", {}), tool("b", {})]
    with forerun.load(agent, draft=None, chat_template=template) as engine:
        first = engine.generate(prompt, tools=tools)
        second = answer(engine)
    assert second.stats.cached_tokens == len(first.prompt_token_ids + first.token_ids) - 1
    with forerun.load(agent, draft=None, chat_template=template) as other:
        assert answer(other).prompt_token_ids == second.prompt_token_ids
        edited = answer(other, content="One two three four five six.").prompt_token_ids
    assert b"One two three four five six." in bytes(token % 256 for token in edited)


def test_with_tools_an_answer_that_is_all_reasoning_is_the_content_too(plain):
    thought = "The answer"
    assert parts(plain.generate(script.MUSE, tools=TOOLS)) == (thought, thought, [], "stop")
    assert parts(plain.generate(script.MUSE, tools=TOOLS, max_tokens=4)) == (
        "The",
        "",
        [],
        "length",
    )
    assert parts(plain.generate(script.MUSE)) == (thought, "", [], "stop")


def test_two_calls_in_one_accepted_run(agent, plain):
    tools = [tool("a", {}), tool("b", {})]
    expected = plain.generate(script.TWICE, tools=tools)
    with forerun.load(agent, draft=Knows(expected), gamma=64, threads=1) as engine:
        chunks = list(engine.stream(script.TWICE, tools=tools))
    assert [len(chunk.tool_calls) for chunk in chunks] == [0, 2]
    assert [call for chunk in chunks for call in chunk.tool_calls] == expected.tool_calls


WARM, HOT = {"temperature": 12, "seed": 1}, {"temperature": 30, "seed": 2}
MUST_BOOK = {"tools": TOOLS, "tool_choice": "book", "reasoning_budget": 9}


@pytest.mark.parametrize(
    ("prompt", "options", "mode"),
    [
        pytest.param(script.TRIP, {"tools": TOOLS}, WARM, id="calls"),
        pytest.param(
            script.BROKEN, {"tools": TOOLS}, {}, id="a call that is steered", marks=pytest.mark.slow
        ),
        pytest.param(script.FACT, MUST_BOOK, HOT, id="a required call", marks=pytest.mark.slow),
        pytest.param(
            script.FACT, {"response_format": AS_CITY}, HOT, id="a schema", marks=pytest.mark.slow
        ),
    ],
)
def test_speculation_changes_nothing(agent, plain, prompt, options, mode):
    options = {"max_tokens": 200, "logprobs": 1, **options, **mode}
    expected = plain.generate(prompt, **options)
    for settings in ({"draft": Oracle(expected, 0.2), "gamma": 3}, {}):
        with forerun.load(agent, threads=1, **settings) as engine:
            event = finish(engine, prompt, **options)
        assert outcome(event.reply) == outcome(expected)
        assert event.reply.tool_calls == expected.tool_calls
        if settings:
            assert_all_origins(event)


@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS}, pytest.param({"response_format": AS_CITY}, marks=pytest.mark.slow)],
)
def test_tokens_that_a_grammar_forces_are_guessed(agent, options):
    with forerun.load(agent, draft="recycle", gamma=8, threads=1) as engine:
        event = finish(engine, script.TRIP if "tools" in options else script.FACT, **options)
    assert event.tally.origins["grammar"] >= (50 if "tools" in options else 4)


def test_a_call_is_held_to_a_tool_that_exists(plain):
    assert plain.generate(script.BROKEN).text == script.NO_SUCH_TOOL
    reply = plain.generate(script.BROKEN, tools=[tool("weather_map", {})], max_tokens=200)
    assert read(reply.tool_calls) == [("weather_map", {})]


def test_a_call_that_the_limit_cuts_is_text(plain):
    reply = plain.generate(script.TRIP, tools=TOOLS, max_tokens=90)
    assert (read(reply.tool_calls), reply.finish_reason) == ([PARIS], "length")
    assert reply.content == "On it." + reply.text.rpartition("</tool_call>")[2]
    assert '"book"' in reply.content


@pytest.mark.parametrize("gamma", slow_but([7], [0, 7, 64]))
def test_a_schema_and_a_stop_apply_after_the_reasoning_even_within_a_draft(agent, plain, gamma):
    with forerun.load(agent, draft=Knows(plain.generate(script.FACT)), gamma=gamma) as engine:
        town = CITY | {
            "properties": {"city": {"const": "Rotterdam"}},
            "additionalProperties": False,
        }
        wanted = {"type": "json_schema", "json_schema": {"schema": town}}
        held = engine.generate(script.FACT, response_format=wanted)
        stopped = engine.generate(script.FACT, stop="city")
    assert (held.reasoning, json.loads(held.content)) == (script.THOUGHT, {"city": "Rotterdam"})
    assert parts(stopped) == (script.THOUGHT, '{"', [], "stop")


def test_reasoning_is_apart_unless_it_is_asked_for_inline(plain):
    assert parts(plain.generate(script.FACT, stop="END"))[:2] == (
        script.THOUGHT,
        script.JSON_ANSWER,
    )
    inline = partial(plain.generate, script.FACT, reasoning_format="inline")
    assert inline(stop="END").text == '<think>\nIs it {"city": 1}? '
    assert inline(response_format=AS_CITY, max_tokens=5).text[0] == "{"


def test_reasoning_that_is_sent_back_is_reused_by_the_next_turn(agent):
    with forerun.load(agent, draft=None, chat_template=DROPS_CALLS) as engine:
        first = engine.generate(script.FACT)
        turn = {"role": "assistant", "content": first.content, "reasoning": first.reasoning}
        chat = [{"role": "user", "content": script.FACT}, turn, {"role": "user", "content": "Why?"}]
        second = engine.generate(chat, max_tokens=1)
    assert second.stats.cached_tokens == len(first.prompt_token_ids + first.token_ids) - 1


@pytest.mark.parametrize("stop", ['"}', "Ro"])
def test_json_that_a_stop_string_cuts_is_an_error(plain, stop):
    with pytest.raises(forerun.ForerunError, match=r"does not fit.*Change stop"):
        plain.generate(script.FACT, response_format=AS_CITY, stop=stop)


def test_reasoning_that_the_prompt_opened_and_the_limit_cut(agent):
    with forerun.load(agent, draft=None, chat_template=OPENS_THINKING) as engine:
        reply = engine.generate(script.FACT, max_tokens=5)
    assert parts(reply) == ("Is it", "", [], "length")


def test_no_effort_means_no_thinking(plain):
    reply = plain.generate(script.FACT, reasoning_effort="none")
    assert parts(reply) == ("", "Rome, at once.", [], "stop")


def test_no_effort_bans_the_tag_where_the_template_has_no_switch(agent):
    template = script.QWEN.replace("enable_thinking is false", "false")
    with forerun.load(agent, draft=None, chat_template=template) as engine:
        reply = engine.generate(script.FACT, reasoning_effort="none", max_tokens=20)
    assert "<think>" not in reply.text and not reply.reasoning


def test_a_budget_closes_the_reasoning(plain):
    reply = plain.generate(script.FACT, reasoning_budget=6, max_tokens=12)
    assert reply.text.startswith("<think>\nIs it</think>") and reply.reasoning == "Is it"


def test_a_suffix_goes_through_the_models_own_tokens(tmp_path, plain):
    marks = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
    folder = make_checkpoint(tmp_path, tokenizer=byte_tokenizer([*SPECIAL_TOKENS, *marks]))
    with forerun.load(folder, draft=None) as engine:
        reply = engine.generate("a", suffix="b", logit_bias={262: 100})
    assert reply.prompt_token_ids == [259, ord("a"), 260, ord("b"), 261]
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [262], "stop")
    with pytest.raises(forerun.ForerunError, match="no fill-in-the-middle tokens"):
        plain.generate("a", suffix="b")
