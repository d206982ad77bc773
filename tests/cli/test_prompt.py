import json
import os
import socket
import sys

import pytest

from tests.cli.terminal import call

WARNING = "warning: the text on stdin was not read"


@pytest.fixture
def ask(capsys, tiny_target):
    def ask(*args):
        flags = ["--model", tiny_target, "--threads", 1, "--max-tokens", 1, "--raw", "--json"]
        result = call(capsys, "generate", *flags, *args)
        assert result.status == 0, result.err
        return bytes(json.loads(result.out)["prompt_token_ids"]).decode(), result.err

    return ask


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text").write_text("text\n")
    return tmp_path / "text"


@pytest.fixture(params=["pipe", "socket"])
def writer(request, monkeypatch):
    """The other end of stdin, which stays open."""
    ends = os.pipe() if request.param == "pipe" else [end.detach() for end in socket.socketpair()]
    with open(ends[0]) as stdin, open(ends[1], "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


def test_waiting_text_is_reported_and_left_for_the_caller(ask, writer):
    writer.write(b"text\n")
    prompt, err = ask("question")
    assert (prompt, err.count(WARNING)) == ("question", 1)
    assert os.read(sys.stdin.fileno(), 100) == b"text\n"


@pytest.mark.timeout(60)
def test_an_idle_stdin_is_not_waited_on(ask, writer):
    assert WARNING not in ask("question")[1]


@pytest.mark.parametrize(
    ("args", "prompt", "warned"),
    [
        (["question"], "question", True),
        (["question", "-"], "question\n\ntext", False),
        (["-", "question"], "text\n\nquestion", False),
        (["question", "--prompt-file", "-"], "question\n\ntext", False),
        (["-", "--prompt-file", "-"], "text", False),
        (["question", "--prompt-file", "{}"], "question\n\ntext", False),
    ],
)
def test_a_file_on_stdin(ask, file, monkeypatch, args, prompt, warned):
    with file.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        got, err = ask(*(arg.format(file) for arg in args))
    assert (got, WARNING in err) == (prompt, warned)


@pytest.mark.parametrize("closed", [True, False])
def test_no_stdin_is_no_cause_for_a_warning(ask, file, monkeypatch, closed):
    with open(os.devnull) as nothing:
        monkeypatch.setattr(sys, "stdin", None if closed else nothing)
        prompt, err = ask("question", "--prompt-file", file)
    assert (prompt, WARNING in err) == ("question\n\ntext", False)
