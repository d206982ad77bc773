import json
import logging
import subprocess
import tomllib
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import typer

from forerun.cli import console, progress
from forerun.cli.flags import Without, with_flags
from forerun.cli.main import COMMANDS
from forerun.declared import Declared, number, option
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.settings import Settings
from tests.cli.terminal import COMMAND, call, refusal


def parse(command, line):
    app = typer.Typer(add_completion=False)
    app.command()(with_flags(command))
    app(line.split(), standalone_mode=False)


def parsed(line):
    seen = []

    def command(settings: Settings, options: Options):
        seen.extend([settings, options])

    parse(command, line)
    return seen


def test_no_flags_give_the_defaults():
    assert parsed("") == [Settings(), Options()]


def test_every_flag_reaches_its_field():
    settings, options = parsed(
        "--model m --draft lookup --draft skip:1,2 --gamma 3 --dtype q8 --draft-dtype q4 "
        "--backend torch --device cuda --threads 2 --context 99 --trust-remote-code "
        "--max-tokens 5 --temperature 0 --top-k -1 --top-p 0.9 --min-p 0.1 --seed 0 "
        "--repetition-penalty 1.1 --presence-penalty -0.5 --frequency-penalty 0.25 "
        "--logit-bias 7=-100 --logit-bias 8=1.5 --stop a --stop b --system s --raw "
        "--template-arg a=false --template-arg b=False --template-arg c=x=y --template-arg d=[1]"
    )
    assert settings == Settings(
        model="m",
        draft=("lookup", "skip:1,2"),
        gamma=3,
        dtype="q8",
        draft_dtype="q4",
        backend="torch",
        device="cuda",
        threads=2,
        context=99,
        trust_remote_code=True,
    )
    assert options == Options(
        max_tokens=5,
        temperature=0.0,
        top_k=-1,
        top_p=0.9,
        min_p=0.1,
        seed=0,
        repetition_penalty=1.1,
        presence_penalty=-0.5,
        frequency_penalty=0.25,
        logit_bias={7: -100.0, 8: 1.5},
        stop=("a", "b"),
        system="s",
        raw=True,
        template_args={"a": False, "b": False, "c": "x=y", "d": [1]},
    )
    unset = {each.name for each in fields(options) if getattr(options, each.name) is None}
    assert unset == {
        *(
            "add_special_tokens",
            "continue_final_message",
            "logprobs",
            "prediction",
            "response_format",
            "suffix",
        ),
        *("tools", "tool_choice", "parallel_tool_calls"),
        *("reasoning_effort", "reasoning_budget", "reasoning_format"),
    }


def test_a_command_can_change_defaults_and_drop_flags():
    seen = []
    defaults = Options(max_tokens=128)

    def command(options: Annotated[Options, Without("raw")] = defaults, own: int = 3):
        seen.extend([options, own])

    parse(command, "--seed 1 --own 4")
    assert seen == [Options(max_tokens=128, seed=1), 4]
    with pytest.raises(typer.TyperException, match="--raw"):
        parse(command, "--raw")


@pytest.mark.parametrize(
    "line", ["--logit-bias 7", "--logit-bias x=1", "--template-arg flag", "--gamma 2.5"]
)
def test_malformed_values_are_named(line):
    with pytest.raises(ForerunError, match=repr(line.split()[1])):
        parsed(line)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(capsys, name):
    assert f"  {name} " in call(capsys).out
    result = call(capsys, name, "--help")
    assert result.status == 0
    assert result.out.startswith(f"Usage: forerun {name} ")


def test_any_declared_options_become_flags():
    @dataclass(frozen=True, kw_only=True)
    class Own(Declared):
        path: Path = option("Needed.", None, "FILE", MISSING)
        gamma: list[int] | None = option("Read by its type, not as the model's gamma.", flag="N")
        size: float = option("Large.", number(1, 1e15), "NUMBER", 2e12)

    seen = []

    def command(own: Own):
        seen.append(own)

    parse(command, "--path a")
    parse(command, "--path b --gamma 1 --gamma 2 --size 70b")
    assert seen == [Own(path=Path("a")), Own(path=Path("b"), gamma=[1, 2], size=70e9)]
    with pytest.raises(typer.TyperException) as missing:
        parse(command, "")
    assert "--path" in missing.value.format_message()
    with pytest.raises(ForerunError, match="size must be"):
        parse(command, "--path a --size 2P")


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["genrate"], "generate"),
        (["--model", "m", "generate"], "not a command"),
        (["generate", "--temprature", "1"], "--temperature"),
        (["generate", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "--seed"], "--seed"),
        (["generate", "two", "prompts"], "forerun generate --help"),
    ],
)
def test_usage_errors_take_one_line(capsys, args, named):
    result = call(capsys, *args)
    assert named in refusal(result)
    assert (result.status, result.err.count("\n")) == (2, 1)


def test_the_exit_status_reaches_the_shell():
    done = subprocess.run([*COMMAND, "nothing"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_control_characters_are_spelled_out():
    assert console.safe("a\x1b[2J\x9b\x07\t雨\r\n") == "a\\x1b[2J\\x9b\\x07\t雨\n"


def test_tables_and_notices_keep_text_as_text(capsys):
    text = "[bold]x[/] :smile: \x1b[31m"
    console.print_table(text, [text], [[text]])
    with console.notices():
        logging.getLogger("forerun").warning("%s", text)
    out, err = capsys.readouterr()
    assert out.count("[bold]x[/] :smile: \\x1b[31m") == 3
    assert err == "warning: [bold]x[/] :smile: \\x1b[31m\n"


def test_json_is_strict(capsys):
    @dataclass
    class Figures:
        values: object
        raw: str = field(default="left out", repr=False)

    console.print_json({1: Figures(np.array([0.5, np.nan])), "n": (np.int64(2), float("inf"))})
    assert json.loads(capsys.readouterr().out) == {"1": {"values": [0.5, None]}, "n": [2, None]}


@pytest.mark.parametrize(("seconds", "left"), [(1000, "0:03:00"), (100, "0:00:40")])
def test_time_left_counts_the_work_since_resuming_or_the_budget(capsys, monkeypatch, seconds, left):
    monkeypatch.setattr(progress, "monotonic", iter([0, 60, 61]).__next__)
    with progress.progress("steps", 8, done=4, logged=True, seconds=seconds) as step:
        step("loss 1.5")
        step("too soon")
    assert capsys.readouterr().err == f"5/8 steps, loss 1.5, about {left} left\n"


def test_the_version_is_the_projects(capsys, request):
    project = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"]
    assert call(capsys, "--version") == (0, f"forerun {project['version']}\n", "")
