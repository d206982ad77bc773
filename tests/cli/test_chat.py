import io
import re
import sys

import pexpect
import pytest

import forerun
from forerun.cli.chat import Conversation
from forerun.errors import ContextError
from forerun.requests.options import Options
from tests.chat import agent as script
from tests.cli.terminal import call, refusal, spawn
from tests.tiny import make_checkpoint

LEFT, UP = "\x1b[D", "\x1b[A"


@pytest.fixture(scope="module")
def engine(tiny_target):
    with forerun.load(tiny_target, draft="none", threads=1) as engine:
        yield engine


@pytest.fixture
def flags(tiny_target):
    return ["chat", "--model", tiny_target, "--threads", 1, "--max-tokens", 12]


def replies_to(engine, messages, **options):
    history = []
    for message in messages:
        history.append({"role": "user", "content": message})
        text = engine.generate(history, max_tokens=12, **options).text
        history.append({"role": "assistant", "content": text})
        yield text


def leave(child):
    child.expect_exact("> ")  # a Ctrl-D that comes before the line editor is listening is lost
    child.sendeof()
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_lines_are_turns(capsys, monkeypatch, flags, engine, tiny_draft, encoding):
    data = "Hello\r\n\r\n雨です\r\nAnd then?".encode(encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    result = call(capsys, *flags, "--system", "Be brief", "--draft", tiny_draft, "--gamma", 3)
    expected = replies_to(engine, ["Hello", "雨です", "And then?"], system="Be brief")
    assert (result.status, result.out.splitlines()) == (0, list(expected))
    assert result.err.count(" cached)") == 2


@pytest.mark.slow
def test_lines_can_be_edited_and_recalled(flags, engine):
    pytest.importorskip("readline")
    child = spawn(*flags, NO_COLOR="1")
    expected = replies_to(engine, ["Hello", "Hello again"])
    for keys in f"Hllo{LEFT * 3}e", f"{UP} again":
        child.expect_exact("> ")
        child.sendline(keys)
        child.expect_exact(next(expected) + "\r\n")
    child.expect_exact("> ")
    child.sendline("x" * 600)
    child.expect("error: [^\n]*512")
    leave(child)


def test_commands_on_a_terminal_change_the_conversation(flags, engine):
    child = spawn(*flags, NO_COLOR="1")
    first, second = replies_to(engine, ["One", "Two"])
    for line, shown in (
        ("/retry", "nothing to retry"),
        ("/help", "/system TEXT"),
        ("/hlep", "is not a command"),
        ("One", first),
        ("Two", second),
        ("/retry", second),
        ("/system Be brief", "is changed"),
        ("/clear", "forgotten"),
        ("/system " + "x" * 600, "context of 512"),
        ("/system", "Be brief"),
        (" /help", next(replies_to(engine, ["/help"], system="Be brief"))),
        ('/system ""', "is changed"),
        ("/clear", "forgotten"),
        ("/etc/hosts", next(replies_to(engine, ["/etc/hosts"]))),
    ):
        child.expect_exact("> ")
        child.sendline(line)
        child.expect_exact(shown)
    child.expect_exact("> ")
    child.sendline("/exit")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_piped_commands_are_messages(capsys, monkeypatch, flags, engine):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"/exit\n/help\n")))
    assert call(capsys, *flags).out.splitlines() == list(replies_to(engine, ["/exit", "/help"]))


@pytest.mark.slow
def test_pasted_lines_are_one_message(flags, engine):
    if "libedit" in pytest.importorskip("readline").__doc__:
        pytest.skip("libedit has no bracketed paste")
    child = spawn(*flags, NO_COLOR="1")
    child.expect_exact("> ")
    child.sendline("\x1b[200~one\r\ttwo\x1b[201~")
    child.expect_exact(next(replies_to(engine, ["one\n\ttwo"])) + "\r\n")
    child.expect_exact("; 27 prompt tokens")
    leave(child)


def test_ctrl_c_ends_the_reply_and_not_the_chat(tmp_path):
    model = make_checkpoint(tmp_path, max_position_embeddings=200_000)
    args = ["--context", 200_000, "--logit-bias", "65=100", "--show-drafts"]
    child = spawn("chat", "--model", model, "--threads", 1, *args, NO_COLOR="1")
    for _ in range(2):
        child.expect_exact("> ")
        child.sendline("Go on")
        child.expect(re.compile(r"\[lookup\|A"))
        child.sendintr()
        child.expect_exact("interrupted")
    child.expect_exact("> ")
    child.send("never mind")
    child.expect_exact("never mind")
    child.sendintr()
    child.expect_exact("Ctrl-D ends the chat")
    leave(child)


def test_the_oldest_turns_make_room(capsys, engine):
    runtime = engine._runtime
    conversation = Conversation(runtime, Options(system="Rules", max_tokens=50), printer=None)

    def ask(message):
        request = conversation.ask(message)
        assert request.max_tokens == 50
        return runtime.codec.decode(request.prompt_ids)

    # The system message takes 15 tokens, a turn 81, and the new message with the cue 29.
    for turn in range(6):
        assert "question 0" in ask(f"question {turn}")
        conversation.record(f"question {turn}", "r" * 50)
    assert capsys.readouterr().err == ""

    with pytest.raises(ContextError):
        conversation.ask("x" * 600)
    prompt = ask("question 6")
    assert re.findall(r"Rules|question \d", prompt) == ["Rules", *(f"question {n}" for n in "456")]
    assert (
        capsys.readouterr().err == "dropped the oldest 4 turns to fit the context of 512 tokens\n"
    )

    assert "question" not in ask("x" * 400)
    assert "dropped the oldest 2 turns" in capsys.readouterr().err


def test_a_message_without_a_reply_can_be_retried_and_is_no_turn(engine):
    conversation = Conversation(engine._runtime, Options(), printer=None)
    conversation.record("answered", "Yes")
    conversation.record("unanswered", "")
    assert conversation.take_back() == "unanswered"
    conversation.record("unanswered", "")
    prompt = engine._runtime.codec.decode(conversation.ask("next").prompt_ids)
    assert re.findall(r"\w*answered|next", prompt) == ["answered", "next"]


def test_mistakes_are_refused_before_the_first_turn(capsys, flags, tmp_path):
    assert "999" in refusal(call(capsys, *flags, "--logit-bias", "999=1"))
    base = make_checkpoint(tmp_path, vocab_size=8)
    assert "no chat template" in refusal(call(capsys, *flags, "--model", base))


@pytest.mark.slow
def test_reasoning_is_dimmed_on_a_terminal(agent):
    child = spawn("chat", "--model", agent, "--threads", 1)
    child.sendline(script.FACT)
    child.expect_exact("tokens")
    dimmed = "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", child.before))
    assert dimmed.endswith(script.THOUGHT)
    assert script.JSON_ANSWER in child.before and "<think>" not in child.before
    leave(child)
