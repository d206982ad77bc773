import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import transformers
from safetensors.numpy import load_file, save_file

import forerun
from forerun.checkpoint.filenames import HINTS_FILE
from forerun.checkpoint.source import open_checkpoint
from forerun.cli.main import run
from forerun.loading.tuned import model_folder
from forerun.training import tune
from forerun.training.destination import MANIFEST
from forerun.training.replies import Replies
from tests.cases import slow_after
from tests.cli.terminal import call, refusal
from tests.tiny import edit_json, make_checkpoint
from tests.tiny_gguf import ARCHITECTURES, convert, make_original
from tests.training.test_train_command import stop_during_fourth_save, with_tests_importable


def command(target, draft, *flags):
    """With no time to spend, a run makes ten replies."""
    words = "tune", target, "--draft", draft, "--minutes", 1e-9, "--max-tokens", 24
    return list(map(str, [*words, "--threads", 1, "--device", "cpu", *flags]))


def rig(patch, speedup):
    """The race is run, but a tiny model's times would decide it by chance."""
    race = tune._race
    patch.setattr(tune, "_race", lambda *arguments: replace(race(*arguments), speedup=speedup))


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A draft with another tokenizer."""
    return make_checkpoint(tmp_path_factory.mktemp("letters"), vocab_size=60, hidden_size=32)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, tiny_target, letters):
    data = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_DATA", str(data))
        rig(patch, 1.5)
        assert run(command(tiny_target, letters)) == 0
    return data


@pytest.fixture
def home(first_run, tmp_path, monkeypatch):
    """The target's folder after one run."""
    monkeypatch.setenv("FORERUN_DATA", str(shutil.copytree(first_run, tmp_path / "data")))
    (folder,) = tmp_path.glob("data/tuned/*")
    return folder


def generate(capsys, model, *flags):
    result = call(capsys, "generate", "--model", model, "--max-tokens", 30, *flags, "Go on")
    assert result.status == 0
    return result


def test_auto_uses_the_tuned_draft_and_the_text_is_plain_decodings(home, tiny_target, capsys):
    for flags in [], ["--temperature", 0.7, "--seed", 3]:
        drafted = generate(capsys, tiny_target, "--gamma", 3, *flags)
        assert f"draft: {home / 'draft'} (f32, tuned) + lookup" in drafted.err
        assert "warning" not in drafted.err
        assert drafted.out == generate(capsys, tiny_target, "--draft", "none", *flags).out


def test_it_belongs_to_the_weights(home, tiny_target, tmp_path, capsys):
    moved = shutil.copytree(tiny_target, tmp_path / "moved")
    assert "tuned)" in generate(capsys, moved, "--dtype", "q4").err
    for kind in "Q4_0", "Q8_0":
        quantised = convert(tiny_target, tmp_path / f"{kind}.gguf", kind)
        assert "tuned)" in generate(capsys, quantised).err
    same_norms = shutil.copytree(tiny_target, tmp_path / "same norms")
    tensors = load_file(same_norms / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][::-1].copy()
    save_file(tensors, same_norms / "model.safetensors")
    assert "tuned)" not in generate(capsys, same_norms).err
    assert "tuned)" not in generate(capsys, make_checkpoint(tmp_path / "other", seed=1)).err


@pytest.mark.parametrize("family", slow_after(2, list(ARCHITECTURES | {"llama": "", "lfm2": ""})))
def test_a_model_and_its_gguf_file_share_a_folder(family, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_DATA", str(tmp_path))
    original, other = (make_original(tmp_path / f"{n}", family, seed=n) for n in (0, 1))
    paths = original, convert(original, tmp_path / "file.gguf", "Q4_0"), other
    first, same, different = (model_folder(open_checkpoint(path)) for path in paths)
    assert first == same != different


def test_the_folder_can_be_shared(home, tiny_target, tmp_path, capsys, monkeypatch):
    shared = shutil.move(home / "draft", tmp_path / "shared")
    monkeypatch.setenv("FORERUN_DATA", os.devnull)
    assert "tuned)" in generate(capsys, tiny_target, "--draft", shared).err
    _, info = transformers.AutoModelForCausalLM.from_pretrained(shared, output_loading_info=True)
    assert not any(info.values())
    assert transformers.AutoTokenizer.from_pretrained(shared).encode("ab") == [97, 98]
    assert {path.name for path in shared.glob("[!.]*")} == {
        *("config.json", "model.safetensors", HINTS_FILE, MANIFEST),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    wider = make_checkpoint(tmp_path / "wider", hidden_size=128)
    with pytest.raises(forerun.ForerunError, match="shared"):
        forerun.load(wider, draft=shared)


def test_only_its_owner_can_read_the_replies(home):
    assert home.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", HINTS_FILE, "../model.json"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 40)])
def test_a_damaged_one_is_left_out_with_a_message(home, tiny_target, capsys, name, harm):
    harm(home / "draft" / name)
    result = generate(capsys, tiny_target)
    assert "draft: lookup + recycle" in result.err
    assert [line for line in result.err.splitlines() if "warning" in line and str(home) in line]


def test_a_later_releases_is_left_out(home, tiny_target, capsys):
    path = home / "draft" / "config.json"
    edit_json(path, forerun_hints={"format_version": 2})
    assert "Upgrade Forerun" in generate(capsys, tiny_target).err


@pytest.mark.parametrize("speedup", [0.99, 1.01])
def test_a_second_run_goes_on_and_installs_only_a_faster_draft(
    home, tiny_target, letters, tmp_path, capsys, monkeypatch, speedup
):
    weights, replies = home / "draft" / "model.safetensors", Replies(home / "replies")
    before, stored = weights.read_bytes(), replies.stored()
    (prompts := tmp_path / "mine.txt").write_text("my own\nmy other")
    rig(monkeypatch, speedup)
    result = call(capsys, *command(tiny_target, letters, "--prompts", prompts))
    assert f"going on from the run that learnt from {len(stored)} replies" in result.err
    assert f"tokens/s with {home / 'draft'}" in result.out
    assert "tokens/s with the new draft" in result.out
    assert ("not installed" in result.out) == (weights.read_bytes() == before) == (speedup < 1)
    added = [replies.notes(key)["prompt"] for key in set(replies.stored()) - set(stored)]
    assert len(added) == len(stored) == 10
    assert {"my own", "my other"} < set(added)
    assert not list(home.glob("candidate/[!.]*"))


def test_a_run_that_is_stopped_while_the_model_writes_keeps_its_replies_and_their_time(
    home, tiny_target, letters, capsys, monkeypatch
):
    replies, add = Replies(home / "replies"), Replies.add

    def add_slowly(self, key, example):
        add(self, key, replace(example, notes=example.notes | {"seconds": 1000}))
        if len(self.stored()) == 22:
            raise KeyboardInterrupt

    arguments = command(tiny_target, letters, "--minutes", 100)
    with monkeypatch.context() as patch:
        patch.setattr(Replies, "add", add_slowly)
        assert call(capsys, *arguments).status == 130
    assert json.loads(call(capsys, *arguments, "--json").out)["seconds"] > 12_000
    assert len(replies.stored()) == 22


def test_a_run_that_is_stopped_in_the_race_does_not_train_again(
    home, tiny_target, letters, capsys, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(tune, "_race", lambda *_: signal.default_int_handler(2, None))
        assert call(capsys, *command(tiny_target, letters)).status == 130
    result = call(capsys, *command(tiny_target, letters, "--json"))
    assert json.loads(result.out)["training_prompts"] == 16
    assert "training on" not in result.err


@pytest.mark.slow
def test_a_killed_run_is_resumed(tiny_target, tiny_draft, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORERUN_DATA", str(tmp_path))
    arguments = command(tiny_target, tiny_draft, "--minutes", 0.1, "--json")
    killed = subprocess.run([sys.executable, __file__, *arguments], env=with_tests_importable())
    assert killed.returncode == -signal.SIGKILL
    stored = sorted(tmp_path.glob("tuned/*/replies/*"))
    assert "tuned)" not in generate(capsys, tiny_target).err

    rig(monkeypatch, 1.5)
    result = call(capsys, *arguments)
    assert "resuming after step 3" in result.err
    assert json.loads(result.out)["installed"]
    assert sorted(tmp_path.glob("tuned/*/replies/*")) == stored
    assert "tuned)" in generate(capsys, tiny_target).err


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORERUN_DATA", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert 'pip install ".[torch]"' in refusal(call(capsys, "tune", "no/such-model"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", 0], "minutes must be"),
        (["--language", "two\nlines"], "a language's name"),
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--context", 8], "raise --context"),
    ],
)
def test_mistakes_get_one_line(home, tiny_target, letters, capsys, flags, message):
    assert message in refusal(call(capsys, *command(tiny_target, letters, *flags)))


if __name__ == "__main__":  # the process that gets killed
    stop_during_fourth_save(lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
    run(sys.argv[1:])
