import io
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter

import pexpect
import pytest

import forerun
from forerun.cli.display import summary
from forerun.engine.results import Reply, Stats
from tests.chat import agent as script
from tests.cli.terminal import COMMAND, call, refusal, spawn
from tests.imports import SLOW_IMPORTS
from tests.tiny import edit_json, make_checkpoint


@pytest.fixture
def flags(tiny_target):
    return ["generate", "--model", str(tiny_target), "--threads", "1", "--max-tokens", "40"]


@pytest.fixture
def reply(capsys, flags):
    def reply(*args):
        result = call(capsys, *flags, "--json", *args)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return reply


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Flags for a reply that runs far longer than any test."""
    model = make_checkpoint(tmp_path_factory.mktemp("endless"), max_position_embeddings=200_000)
    return ["generate", "Hi", "--model", str(model), "--threads", "1", "--context", "200000"]


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def prompt_of(reply):
    return bytes(token for token in reply["prompt_token_ids"] if token < 256).decode()


def test_text_and_json_equal_the_python_api(capsys, flags, reply, tiny_target, tiny_draft):
    with forerun.load(tiny_target, draft="none", threads=1) as engine:
        expected = engine.generate("Hello", max_tokens=40, temperature=0.7, seed=1)
    args = ["Hello", "--draft", tiny_draft, "--gamma", 3, "--temperature", 0.7, "--seed", 1]

    result = call(capsys, *flags, *args)
    assert (result.status, result.out) == (0, expected.text + "\n")
    assert result.err.splitlines()[-1].startswith("40 tokens (the limit), ")

    got = reply(*args)
    stats = got.pop("stats")
    assert got == {
        "text": expected.text,
        "content": expected.text,
        "reasoning": "",
        "token_ids": expected.token_ids,
        "prompt_token_ids": expected.prompt_token_ids,
        "finish_reason": "length",
    }
    assert (stats["prompt_tokens"], stats["completion_tokens"]) == (24, 40)
    assert 0 < stats["accepted"] < stats["drafted"]
    assert 0 < stats["target_passes"] < 39
    assert stats["first_token_s"] > 0 and stats["decode_s"] > 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_and_stdin_read_like_the_argument(reply, monkeypatch, tmp_path, encoding):
    data = "雨 one\r\ntwo\r\n".encode(encoding)
    (tmp_path / "p.txt").write_bytes(data)
    assert prompt_of(reply("--raw", "--prompt-file", tmp_path / "p.txt")) == "雨 one\ntwo"
    for args in [], ["-"], ["--prompt-file", "-"]:
        feed(monkeypatch, data)
        assert prompt_of(reply("--raw", *args)) == "雨 one\ntwo"


def test_the_prompt_goes_through_the_template(reply, tmp_path):
    assert (
        prompt_of(reply("Hi", "--system", "Be {{ x }}"))
        == "system\nBe {{ x }}\nuser\nHi\nassistant\n"
    )
    model = make_checkpoint(tmp_path)
    template = "{{ messages[0].content }}{% if enable_thinking is false %} quickly{% endif %}"
    edit_json(model / "tokenizer_config.json", chat_template=template)
    assert prompt_of(reply("Go", "--model", model)) == "Go"
    args = ["--template-arg", "enable_thinking=false"]
    assert prompt_of(reply("Go", "--model", model, *args)) == "Go quickly"


def test_bias_penalties_and_stops_shape_the_reply(reply):
    biased = ["Hi", "--logit-bias", "65=100", "--logit-bias", "66=70"]
    assert reply(*biased)["text"] == "A" * 40
    assert "B" in reply(*biased, "--frequency-penalty", 2)["text"]
    stopped = reply(*biased, "--frequency-penalty", 2, "--stop", "B")
    assert (set(stopped["text"]), stopped["finish_reason"]) == ({"A"}, "stop")


def test_a_prediction_file_is_drafted_from(reply, tmp_path):
    plain = reply("Hi", "--draft", "none")
    (tmp_path / "old.txt").write_text(plain["text"], encoding="utf-16")
    got = reply("Hi", "--gamma", 4, "--prediction-file", tmp_path / "old.txt")
    assert got["token_ids"] == plain["token_ids"]
    assert got["stats"]["accepted_prediction_tokens"] >= 25


def test_origins_are_readable_without_colour(capsys, flags, reply, tiny_draft):
    no_brackets = [arg for char in "[]|" for arg in ("--logit-bias", f"{ord(char)}=-100")]
    args = ["Hi", "--draft", tiny_draft, "--gamma", 2, *no_brackets]
    expected = reply(*args)
    result = call(capsys, *flags, *args, "--show-drafts")
    run = re.compile(r"\[([^|]+)\|([^\]]*)\]")
    assert run.sub(r"\2", result.out) == expected["text"] + "\n"
    counts = Counter(origin for origin, text in run.findall(result.out) for _ in text)
    for origin, count in counts.items():
        assert f"{origin} {count}" in result.err
    assert counts.pop("corrected") and counts.pop("bonus")
    assert list(counts.values()) == [expected["stats"]["accepted"]]


def test_origins_are_coloured_on_a_terminal(flags, reply, tiny_draft):
    args = ["Hi", "--draft", tiny_draft, "--gamma", 2]
    line = spawn(*flags, *args, "--show-drafts").read().splitlines()[-3]
    assert set(re.findall(r"\x1b\[([\d;]+)m", line)) == {"32", "4;31", "1;34", "0"}
    assert re.sub(r"\x1b\[[\d;]+m", "", line) == reply(*args)["text"]


@pytest.mark.slow
def test_a_models_escapes_reach_a_pipe_but_no_terminal(capsys, flags):
    args = [*flags, "Hi", "--logit-bias", "27=100", "--max-tokens", 2]
    assert call(capsys, *args).out == "\x1b\x1b\n"
    screen = spawn(*args, NO_COLOR="1").read()
    assert "\\x1b\\x1b\r\n" in screen and "\x1b" not in screen


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ([], "empty"),
        ([""], "empty"),
        (["Hi", "--prompt-file", "sjis.txt"], "UTF-8"),
        (["Hi", "-"], "stdin is empty"),
        (["--prompt-file", "missing.txt"], "missing.txt"),
        (["--prompt-file", "."], "directory"),
        (["Hi", "--prediction-file", "missing.txt"], "missing.txt"),
        (["Hi", "--json", "--show-drafts"], "--show-drafts"),
        (["Hi", "--model", "./missing"], "missing"),
        (["Hi", "--dtype", "q5"], "q8"),
        (["Hi", "--temperature", "-1", "--model", "./missing"], "temperature"),
        (["Hi", "--temperature", "nan"], "temperature"),
        (["Hi", "--max-tokens", "0"], "max_tokens"),
        (["Hi", "--logit-bias", "9999=1"], "9999"),
        (["x" * 600], "512"),
        (["bad \udcff byte"], ""),
    ],
)
def test_a_mistake_ends_in_one_line(capsys, flags, monkeypatch, tmp_path, args, named):
    monkeypatch.chdir(tmp_path)
    feed(monkeypatch, b"")
    (tmp_path / "sjis.txt").write_bytes("雨の東京".encode("shift_jis"))
    result = call(capsys, *flags, *args)
    assert named in refusal(result)
    assert result.status == 1


@pytest.mark.slow
def test_a_terminal_with_no_prompt_is_not_waited_on(flags):
    child = spawn(*flags)
    child.expect("the prompt is empty")
    child.expect(pexpect.EOF)


@pytest.mark.parametrize("ending", [signal.SIGPIPE, signal.SIGINT])
@pytest.mark.slow
def test_a_closed_pipe_or_ctrl_c_ends_it_quietly(endless, ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *endless], **pipes) as process:
        try:
            assert process.stdout.read(5)
            if ending == signal.SIGPIPE:
                process.stdout.close()
            else:
                process.send_signal(ending)
            assert process.wait(60) == 128 + ending
        finally:
            process.kill()
        assert not re.search(rb"Traceback|Error|error|Exception", process.stderr.read())


def test_it_imports_nothing_slow_and_survives_an_ascii_stdout(flags):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *flags, "Hi", "--logit-bias", "255=100"],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "\\ufffd" * 40 + "\n"
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "numpy" in imported and imported.isdisjoint(SLOW_IMPORTS | {"starlette"})


def test_the_statistics_line():
    def line(finish_reason, *numbers):
        stats = Stats(**dict(zip(Stats.__annotations__, numbers, strict=True)))
        empty = {"text": "", "token_ids": [], "prompt_token_ids": [], "logprobs": None}
        return summary(Reply(**empty, finish_reason=finish_reason, stats=stats))

    assert line("length", 30, 41, 16, 48, 24, 0.5, 2.0, 20, 3, 1) == (
        "41 tokens (the limit), 20.0 tokens/s, 2.50 per pass, 24 of 48 drafted accepted, "
        "3 of 4 predicted accepted; 30 prompt tokens (20 cached) in 0.50 s"
    )
    assert line("stop", 1, 1, 0, 0, 0, 0.25, 0.0, 0, 0, 0) == "1 token; 1 prompt token in 0.25 s"


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_reasoning_goes_to_stderr_unless_it_is_asked_for_inline(
    capsys, monkeypatch, agent, command
):
    def run(*flags):
        feed(monkeypatch, script.FACT.encode())
        return call(capsys, command, "--model", agent, "--threads", 1, *flags)

    apart = run()
    assert apart.out == script.JSON_ANSWER + "\n" and script.THOUGHT in apart.err
    assert run("--reasoning", "inline").out.startswith(f"<think>\n{script.THOUGHT}\n</think>")
