"""The arguments of `load` and `generate`."""

import logging
import re
import sys
from pathlib import Path
from typing import Literal

import pydantic
import pytest

import forerun
from forerun.loading import drafters as draft_sources
from forerun.requests.generation_config import GenerationConfig
from forerun.requests.options import Options
from forerun.sampling.params import SamplingParams
from tests.tiny import letter_tokenizer, make_checkpoint


@pytest.fixture(scope="module")
def engine(tiny_target):
    with forerun.load(tiny_target, draft="none", threads=1) as engine:
        yield engine


def test_the_typed_keywords_are_the_options(engine):
    for method in (engine.generate, engine.stream, engine.generate_many):
        with pytest.raises(TypeError, match="temprature"):
            method(["a"], temprature=1)


@pytest.mark.slow
def test_a_type_checker_knows_the_keywords(tmp_path, monkeypatch):
    import mypy.api

    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[2] / "src"))
    calls = ['generate(prompt="a", top_k=1)', 'stream("a", top_c=1)', 'generate_many([], seed="1")']
    program = "import forerun\n" + "".join(f"forerun.load().{call}\n" for call in calls)
    program += "forerun.load('a', dtype='q8', thread=1)"
    flags = [
        "--config-file=",
        "--follow-imports=silent",
        "--no-site-packages",
        "--ignore-missing-imports",
        f"--cache-dir={tmp_path}",
    ]
    report, _, _ = mypy.api.run([*flags, "-c", program])
    assert re.findall(r":(\d): error: [^\n]*?\"(top_c|seed|thread)\"", report) == [
        ("3", "top_c"),
        ("4", "seed"),
        ("5", "thread"),
    ]
    assert "Found 3 errors" in report


def test_a_bad_value_is_the_error_of_each_of_many_prompts(engine):
    errors = [str(error) for _, error in engine.generate_many(["a", "b"], top_p=2)]
    assert errors == ["top_p must be a number from 0 to 1, not 2"] * 2


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {}),
        ({"temperature": 0.6, "top_p": 0.9}, {"top_p": 0.9}),
        ({"do_sample": True, "top_k": None}, {"temperature": 1.0}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
    ],
)
def test_defaults_are_only_the_keys_that_are_present(config, expected):
    assert GenerationConfig(config, 9).sampling(Options()) == SamplingParams(**expected)


def test_prompts_go_through_the_template_unless_raw(engine):
    def text(prompt, **options):
        ids = engine.generate(prompt, max_tokens=1, **options).prompt_token_ids
        return bytes(token for token in ids if token < 256).decode()

    assert text("Hi") == text([{"role": "user", "content": "Hi"}]) == "user\nHi\nassistant\n"
    assert text("Hi", system="Be brief") == "system\nBe brief\nuser\nHi\nassistant\n"
    assert text("Hi", raw=True) == text([72, 105]) == "Hi"


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "A prompt is"),
        (b"a", {}, "A prompt is"),
        ([259], {}, "259"),
        ([-1], {}, "-1"),
        ([1, "a"], {}, "whole numbers"),
        (["a"], {}, "message"),
        ("\ud800", {}, "surrogate"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"logprobs": -1}, "logprobs"),
        ("a", {"stop": [1]}, "stop"),
        ("a", {"stop": ["a"] * 300}, "256"),
        ("a", {"logit_bias": {999: 1}}, "999"),
        ("a", {"logit_bias": dict.fromkeys(range(259), float("-inf"))}, "no token"),
        ("a", {"raw": True, "system": "b"}, "system"),
        ("a", {"prediction": 5}, "prediction"),
    ],
)
def test_bad_requests_name_their_cause(engine, prompt, options, cause):
    with pytest.raises(forerun.ForerunError, match=cause):
        engine.generate(prompt, **options)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gamma": -1}, "gamma"),
        ({"gamma": 2.5}, "gamma"),
        ({"dtype": "int3"}, "q8, q4"),
        ({"threads": 0}, "threads"),
        ({"context": 513}, "512 tokens, not 513"),
        ({"draft": ["none", "lookup"]}, "none"),
        ({"draft": "skip:a"}, "skip:3,5"),
        ({"draft": "skip:0-1"}, "layers 0 to 1"),
        ({"draft": "skip:7"}, "layers 0 to 1"),
        ({"draft": "py:json"}, "py:module:factory"),
        ({"draft": "py:no_such_module:make"}, "no_such_module"),
        ({"draft": "py:collections:Counter"}, "not a drafter"),
        ({"draft": 5}, "not a drafter"),
        ({"backend": "native", "device": "cuda"}, "CPU"),
        ({"backend": "torch", "dtype": "q8"}, "native"),
    ],
)
def test_bad_settings_name_their_cause(tiny_target, settings, cause):
    with pytest.raises(forerun.ForerunError, match=cause):
        forerun.load(tiny_target, **settings)


def test_a_draft_with_another_tokenizer_leaves_the_reply_as_it_is(engine, tiny_target, tmp_path):
    draft = make_checkpoint(tmp_path, tokenizer=letter_tokenizer(259))
    with forerun.load(tiny_target, draft=draft, gamma=2, threads=1) as drafting:
        reply = drafting.generate("Hello", max_tokens=24)
    assert reply.stats.drafted > 0
    assert reply.token_ids == engine.generate("Hello", max_tokens=24).token_ids


@pytest.mark.parametrize("present", [True, False])
def test_auto_takes_the_sibling_or_goes_on_without_it(
    tiny_target, tiny_draft, monkeypatch, caplog, present
):
    name = str(tiny_draft) if present else "/no/such/draft"
    monkeypatch.setattr(draft_sources, "sibling", lambda *_: name)
    with caplog.at_level(logging.INFO, "forerun"), forerun.load(tiny_target, threads=1) as engine:
        assert len(engine.generate("a", max_tokens=4).token_ids) == 4
    *notices, start = caplog.messages
    assert f"native back end, {forerun._kernels.instruction_set()} kernels, 1 thread" in start
    assert start.endswith(f"draft: {name} (f32) + lookup" if present else ": lookup + recycle")
    assert [name in notice for notice in notices] == [True] * (not present)


def test_keywords_win_over_folders(tiny_target, tmp_path, monkeypatch):
    make_checkpoint(tmp_path / "lookup")
    monkeypatch.chdir(tmp_path)
    with forerun.load(tiny_target, draft=["lookup", "./lookup"]) as engine:
        assert [drafter.name for drafter in engine._runtime.drafters] == ["lookup", "model"]


def test_a_plugin_is_found_in_the_current_folder(tiny_target, engine, tmp_path, monkeypatch):
    source = "class Echo:\n def propose(self, ids, n):\n  return [ids.pop()] * 99"
    (tmp_path / "echo_plugin.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with forerun.load(tiny_target, draft="py:echo_plugin:Echo", gamma=2, threads=1) as drafted:
        reply = drafted.generate("a", max_tokens=20)
    assert reply.text == engine.generate("a", max_tokens=20).text
    assert 20 < reply.stats.drafted <= 2 * reply.stats.target_passes


@pytest.mark.parametrize(
    "answer",
    [
        lambda: 1 / 0,
        sys.exit,
        lambda: [259],
        lambda: [-1],
        lambda: [1.5],
        lambda: "ab",
        lambda: None,
    ],
)
def test_a_faulty_plugin_is_reported_once_and_dropped(tiny_target, engine, caplog, answer):
    class Faulty:
        def propose(self, token_ids, max_tokens):
            return answer()

    with forerun.load(tiny_target, draft=Faulty(), gamma=2, threads=1) as drafted:
        for prompt in "ab":
            expected = engine.generate(prompt, max_tokens=20).text
            assert drafted.generate(prompt, max_tokens=20).text == expected
    assert sum("Faulty failed and is dropped" in message for message in caplog.messages) == 1


def test_a_pydantic_class_is_a_response_format(tmp_path):
    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"] = pydantic.Field(alias="Answer")

    class Opaque(pydantic.BaseModel, arbitrary_types_allowed=True):
        error: Exception

    model = make_checkpoint(tmp_path, generation_config={"eos_token_id": 258})
    with forerun.load(model, threads=1) as engine:
        reply = engine.generate("Well?", response_format=Verdict)
        assert Verdict.model_validate_json(reply.content).answer in ("yes", "no")
        for kind, cause in (dict, "which dict is not"), (Opaque, "has no JSON schema"):
            with pytest.raises(forerun.ForerunError, match=cause):
                engine.generate("Well?", response_format=kind)
