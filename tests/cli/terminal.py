"""Ways to run the `forerun` command in tests."""

import os
import sys
from typing import NamedTuple

import pexpect

from forerun.cli.main import run

COMMAND = [sys.executable, "-m", "forerun"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def call(capsys, *args):
    """In this process."""
    capsys.readouterr()
    return Result(run([str(arg) for arg in args]), *capsys.readouterr())


def refusal(result):
    """The one line that a mistake ends in."""
    assert result.status != 0
    assert result.out == ""
    lines = result.err.splitlines()
    assert [line for line in lines if line.startswith("error: ")] == lines[-1:] != []
    return lines[-1]


def spawn(*args, **environment):
    """In a pseudo-terminal."""
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull, **environment}
    program, *words = [*COMMAND, *map(str, args)]
    child = pexpect.spawn(program, words, env=env, encoding="utf-8", timeout=60)
    child.delaybeforesend = None
    return child
