"""`forerun list`, `pull` and `rm`, against the stand-in for the hub."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from forerun.checkpoint import store
from forerun.loading import drafters
from tests.checkpoint.stand_in import NAME
from tests.cli.terminal import call, refusal
from tests.tiny import make_checkpoint


@pytest.fixture(autouse=True)
def home(hub, tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "packed"))
    monkeypatch.setattr(store, "MIN_BYTES", 0)
    return tmp_path / "packed"


@pytest.fixture
def listed(capsys):
    def listed():
        rows = json.loads(call(capsys, "list", "--json").out)
        return {row["name"]: (row["downloaded_bytes"], row["packed_bytes"]) for row in rows}

    return listed


def use(capsys, model, *flags):
    done = call(capsys, "generate", "Hi", "--model", model, "--max-tokens", 2, *flags)
    assert done.status == 0, done.err
    return done.err


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def typing(monkeypatch, text):
    monkeypatch.setattr(
        sys, "stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(text)
    )


def test_a_pulled_draft_serves_without_the_hub(capsys, monkeypatch, hub, tiny_target, listed):
    monkeypatch.setattr(drafters, "GENERAL_DRAFT", NAME)
    monkeypatch.setattr(drafters, "GENERAL_FROM_BYTES", 0)
    hub.gated = True
    assert call(capsys, "pull", tiny_target, "--draft", "lookup").status == 0
    assert call(capsys, "pull", tiny_target).status == 1  # where loading would go on without it
    hub.gated = False
    assert call(capsys, "pull", tiny_target).out.split() == [str(tiny_target), NAME]
    assert listed() == {NAME: (size(hub.folder), 0)}
    hub.requests.clear()
    assert f"draft: {NAME}" in use(capsys, tiny_target)
    assert hub.requests == []


def test_rm_asks_before_it_touches_the_shared_cache(
    capsys, monkeypatch, tmp_path, hub, home, listed
):
    assert "no models yet" in call(capsys, "list").err
    for dtype in "q8", "f32":
        use(capsys, NAME, "--dtype", dtype)
    fork = tmp_path / "cache" / "models--other--fork"  # with the same commit
    shutil.copytree(tmp_path / "cache" / "models--owner--model", fork, symlinks=True)
    before = {NAME: (size(hub.folder), size(home)), "other/fork": (size(hub.folder), 0)}
    assert listed() == before and NAME in call(capsys, "list").out

    assert "--yes" in refusal(call(capsys, "rm", NAME))
    assert "forerun list" in refusal(call(capsys, "rm", "--yes", NAME, "owner/mode"))
    for answer in "\n", "", "no\n":
        typing(monkeypatch, answer)
        assert "nothing was removed" in call(capsys, "rm", NAME).err
    assert listed() == before
    typing(monkeypatch, "y\n")
    assert call(capsys, "rm", NAME).status == 0
    assert list(listed()) == ["other/fork"] and not size(home)
    assert not (tmp_path / "cache" / "models--owner--model").exists()


def test_packed_copies_go_unasked_and_users_own_files_stay(
    capsys, monkeypatch, tmp_path, home, listed
):
    own = make_checkpoint(tmp_path / "own")
    files = set(own.iterdir())
    use(capsys, own)
    assert listed() == {str(own): (0, size(home))}
    monkeypatch.chdir(tmp_path)
    assert call(capsys, "rm", "./own/").status == 0
    assert listed() == {} and set(own.iterdir()) == files

    use(capsys, NAME)
    (unlabelled := home / f"{'a' * 32}.packed").write_bytes(bytes(9000))
    assert listed()[str(unlabelled)] == (0, 9000)
    assert call(capsys, "rm").status == 2
    assert call(capsys, "rm", "--packed").status == 0
    assert list(listed()) == [NAME] and not size(home)


def test_each_quantisation_is_a_model_of_its_own(capsys, tmp_path, listed):
    root = tmp_path / "cache" / "models--owner--gguf"
    (root / "blobs").mkdir(parents=True)
    (snapshot := root / "snapshots" / ("a" * 40)).mkdir(parents=True)
    names = ["m-Q8_0.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"]
    for number, name in enumerate(names, 1):
        (root / "blobs" / str(number)).write_bytes(bytes(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert listed() == {"owner/gguf:Q4_K_M": (5, 0), "owner/gguf:Q8_0": (1, 0)}
    assert call(capsys, "rm", "-y", "hf.co/owner/gguf:q4_k_m").status == 0
    assert list(listed()) == ["owner/gguf:Q8_0"] and size(root / "blobs") == 1
    assert call(capsys, "rm", "-y", "owner/gguf").status == 0
    assert not root.exists()


def test_a_damaged_download_can_be_removed(capsys, tmp_path, listed):
    root = tmp_path / "cache" / "models--owner--half"
    (root / "blobs").mkdir(parents=True)
    (root / "blobs" / "a").write_bytes(bytes(7))
    (snapshot := root / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/gone")
    assert listed() == {"owner/half": (7, 0)}
    assert "--yes" in refusal(call(capsys, "rm", "owner/half"))
    assert call(capsys, "rm", "-y", "owner/half").status == 0
    assert not root.exists()


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q8_0"])
def test_only_what_the_cache_owns_is_removed(capsys, tmp_path, name):
    use(capsys, NAME)
    root = tmp_path / "cache" / "models--owner--model"
    (snapshot,) = (root / "snapshots").iterdir()
    downloaded = [*snapshot.iterdir(), *(root / "blobs").iterdir()]
    (elsewhere := tmp_path / "mine").mkdir()
    made = [
        elsewhere / "tuned.gguf",
        snapshot / "notes.txt",
        snapshot / "converted-Q4_0.gguf",
        root / "blobs" / "abc.incomplete",
        root / "README.txt",
        root / "blobs" / "abc.part",
        root / "refs" / "notes.txt",
    ]
    for path in made:
        path.write_text("mine")
    links = {snapshot / "tuned-Q8_0.gguf": made[0], snapshot / "adapters": elsewhere}
    for link, target in links.items():
        link.symlink_to(target)
    done = call(capsys, "rm", "-y", name)
    assert done.status == 0
    assert all(path.read_text() == "mine" for path in made) and all(map(Path.exists, links))
    named = [*made[1:], *links] if name == NAME else [snapshot / "tuned-Q8_0.gguf"]
    assert sorted(re.findall("kept (.*?),", done.err)) == sorted(map(str, named))
    assert {os.path.lexists(path) for path in downloaded} == {name != NAME}


def test_a_cache_without_links_loses_only_the_files_that_the_hub_listed(capsys, tmp_path):
    use(capsys, NAME)
    root = tmp_path / "cache" / "models--owner--model"
    (snapshot,) = (root / "snapshots").iterdir()
    for link in list(snapshot.iterdir()):
        link.resolve().replace(link)
    (snapshot / "notes.txt").write_text("mine")
    assert call(capsys, "rm", "-y", NAME).status == 0
    assert os.listdir(snapshot) == ["notes.txt"]
