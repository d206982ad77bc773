"""`train distill` with invented prompts, and a draft that has another tokenizer."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
import transformers

import forerun
from forerun.checkpoint.filenames import HINTS_FILE
from forerun.cli.main import run
from forerun.training import distill
from forerun.training.destination import MANIFEST
from forerun.training.replies import Replies, split
from tests.cli.terminal import call, refusal
from tests.tiny import edit_json, make_checkpoint
from tests.tiny_gguf import convert
from tests.training.test_train_command import stop_during_fourth_save, with_tests_importable

MAX_TOKENS = 24


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("letters"), vocab_size=200)


@pytest.fixture(scope="module")
def command(tiny_target, letters):
    def command(folder, *flags):
        """With no time to spend, a run invents ten prompts."""
        words = [
            *("train", "distill", "--model", tiny_target, "--draft", letters, "--json"),
            *("--out", folder / "out", "--data", folder / "data", "--minutes", 1e-9),
            *("--max-tokens", MAX_TOKENS, "--threads", 1, "--device", "cpu", *flags),
        ]
        return list(map(str, words))

    return command


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "prompts").write_text("\n".join(f"prompt {number}" for number in range(60)))
    flags = "--prompts", folder / "prompts", "--minutes", 100, "--holdout", 0.25
    with redirect_stdout(io.StringIO()) as stdout:
        assert run(command(folder, *flags, "--learning-rate", 1e-3)) == 0
    return folder / "out", json.loads(stdout.getvalue())


def test_it_gains_as_reported(trained, tiny_target):
    out, report = trained
    assert report["acceptance"]["low"] > 0.05
    recorded = json.loads((out / MANIFEST).read_text())["run"]
    stored = Replies(out.parent / "data" / recorded["recipe"]["target"])
    prompts = [stored.read(key).prompt.tolist() for key in split(recorded["keys"], 0.25)[1]]
    with forerun.load(tiny_target, draft=out, gamma=5, threads=1) as engine:
        replies = [engine.generate(prompt, max_tokens=MAX_TOKENS) for prompt in prompts]
    measured = report["held_out_tokens"] / sum(reply.stats.target_passes for reply in replies)
    # The report's hints come from states that were stored in f16.
    assert measured == pytest.approx(report["tokens_per_pass"]["after"], rel=0.02)


@pytest.mark.parametrize("flags", [[], ["--temperature", 0.3, "--seed", 3]])
def test_the_text_is_plain_decodings_in_any_quantisation(
    trained, tiny_target, tmp_path, capsys, flags
):
    for model in tiny_target, convert(tiny_target, tmp_path / "file.gguf", "Q4_0"):
        words = "generate", "--model", model, "--max-tokens", 40, *flags, "prompt 99"
        drafted = call(capsys, *words, "--draft", trained[0], "--gamma", 3)
        assert "with hints)" in drafted.err
        assert "warning" not in drafted.err
        assert drafted.out == call(capsys, *words, "--draft", "none").out != ""


def test_the_folder_is_an_ordinary_model(trained):
    out = trained[0]
    _, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert transformers.AutoTokenizer.from_pretrained(out).encode("ab") == [97, 98]


def test_it_can_be_distilled_again(command, trained, tmp_path, capsys):
    assert call(capsys, *command(tmp_path, "--draft", trained[0])).status == 0
    assert (tmp_path / "out" / HINTS_FILE).read_bytes() == (trained[0] / HINTS_FILE).read_bytes()


def make_newer(out):
    edit_json(out / "config.json", forerun_hints={"format_version": 2})


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda out: (out / HINTS_FILE).unlink(), HINTS_FILE),
        (lambda out: os.truncate(out / HINTS_FILE, 40), HINTS_FILE),
        (make_newer, "Upgrade"),
    ],
)
def test_hints_that_cannot_be_read_are_refused(trained, tiny_target, tmp_path, harm, message):
    harm(out := shutil.copytree(trained[0], tmp_path / "out"))
    with pytest.raises(forerun.ForerunError, match=message):
        forerun.load(tiny_target, draft=out)


def test_a_target_of_another_shape_is_refused(trained, tmp_path):
    with pytest.raises(forerun.ForerunError, match="128"):
        forerun.load(make_checkpoint(tmp_path, hidden_size=128), draft=trained[0])


def test_a_target_without_a_sibling_gets_the_general_draft(
    command, letters, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(distill, "GENERAL_DRAFT", str(letters))
    assert call(capsys, *command(tmp_path, "--draft", "auto")).status == 0
    assert (tmp_path / "out" / HINTS_FILE).exists()


def test_a_stop_loses_neither_the_invented_replies_nor_their_time(
    command, tmp_path, capsys, monkeypatch
):
    def add_slowly(self, key, example, add=Replies.add):
        add(self, key, replace(example, notes=example.notes | {"seconds": 1000}))
        if len(self.stored()) == 12:
            raise KeyboardInterrupt

    arguments = command(tmp_path, "--minutes", 100)
    with monkeypatch.context() as patch:
        patch.setattr(Replies, "add", add_slowly)
        assert call(capsys, *arguments).status == 130
    assert json.loads(call(capsys, *arguments).out)["seconds"] > 12_000
    assert len(list(tmp_path.glob("data/*/*"))) == 12
    assert "has 0 replies" in call(capsys, *command(tmp_path, "--language", "Welsh")).err


@pytest.mark.slow
def test_a_killed_run_is_resumed(command, tmp_path, capsys):
    arguments = command(tmp_path, "--minutes", 0.1)
    killed = subprocess.run([sys.executable, __file__, *arguments], env=with_tests_importable())
    assert killed.returncode == -signal.SIGKILL
    stored = sorted(tmp_path.glob("data/*/*"))
    assert "resuming after step 3" in call(capsys, *arguments).err
    assert sorted(tmp_path.glob("data/*/*")) == stored
    assert (tmp_path / "out" / HINTS_FILE).exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--language", "two\nlines"], "a language's name"), (["--context", 8], "raise --context")],
)
def test_mistakes_get_one_line(command, tmp_path, capsys, flags, message):
    assert message in refusal(call(capsys, *command(tmp_path, *flags)))


if __name__ == "__main__":  # the process that gets killed
    stop_during_fourth_save(lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
    run(sys.argv[1:])
