"""The real huggingface_hub client against a stand-in for the hub on loopback."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import forerun
from forerun.checkpoint.hub import cache_folder
from forerun.checkpoint.source import open_checkpoint
from tests.checkpoint.stand_in import NAME, refusal
from tests.tiny import edit_json, write_json


def weight_files():
    return tuple({tensor.path for tensor in open_checkpoint(NAME).weights().values()})


def test_only_small_files_and_then_only_indexed_weights_are_downloaded(hub):
    small = {path.name for path in hub.folder.glob("*.json")}
    (hub.folder / "model.safetensors").rename(hub.folder / "part-1.safetensors")
    index = "model.safetensors.index.json"
    write_json(hub.folder / index, {"weight_map": {"lm_head.weight": "part-1.safetensors"}})
    for stray in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "q4.gguf"):
        (hub.folder / stray).write_text(stray)

    checkpoint = open_checkpoint(NAME)
    assert hub.downloaded() == small
    assert checkpoint.eos_ids == {258}
    assert checkpoint.has("modeling.py") and not checkpoint.has("chat_template.jinja")
    assert checkpoint.weights()["model.norm.weight"].shape == (64,)
    assert hub.downloaded() == small | {index, "part-1.safetensors"}


def test_a_warm_cache_needs_neither_the_network_nor_the_hub_library(hub):
    open_checkpoint(NAME).weights()
    hub.requests.clear()
    script = (
        "import sys; from forerun.checkpoint.source import open_checkpoint; "
        f"print(len(open_checkpoint({NAME!r}).weights()), 'huggingface_hub' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"21", b"False"]
    assert hub.requests == []


def test_the_cache_stays_readable_to_the_hub_library(hub, tmp_path):
    checkpoint = open_checkpoint(NAME)
    cached = huggingface_hub.try_to_load_from_cache(NAME, "config.json", tmp_path / "cache")
    assert cached == str(checkpoint.folder / "config.json")
    assert huggingface_hub.scan_cache_dir(tmp_path / "cache").warnings == []


def test_a_cache_that_another_program_half_filled_is_completed(hub, tmp_path):
    huggingface_hub.hf_hub_download(NAME, "config.json", cache_dir=tmp_path / "cache")
    assert open_checkpoint(NAME).eos_ids == {258}


def test_a_cache_that_another_program_filled_works_without_a_network(hub, tmp_path):
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name, cache_dir=tmp_path / "cache")
    hub.stop()
    checkpoint = open_checkpoint(NAME)
    assert checkpoint.eos_ids == {258}
    assert len(checkpoint.weights()) == 21


def test_a_model_downloaded_again_is_used_at_its_new_commit(hub, tmp_path):
    weight_files()
    hub.commit = "b" * 40
    write_json(hub.folder / "generation_config.json", {"eos_token_id": 256})
    assert open_checkpoint(NAME).eos_ids == {258}
    huggingface_hub.hf_hub_download(NAME, "config.json", cache_dir=tmp_path / "cache")
    assert open_checkpoint(NAME).eos_ids == {256}


def test_what_release_0_1_0_downloaded_opens_without_asking_the_hub(hub, caplog):
    write_json(hub.folder / "added_tokens.json", {})
    download(hub, *(set(os.listdir(hub.folder)) - {"added_tokens.json"}))
    (listings := cache_folder() / "models--owner--model" / "forerun").mkdir()
    (listings / f"{hub.commit}.json").write_text(json.dumps({"files": os.listdir(hub.folder)}))
    hub.requests.clear()
    assert len(open_checkpoint(NAME).weights()) == 21
    assert hub.requests == [] and not caplog.text


def test_files_with_unusual_names_need_no_network_either(hub):
    (hub.folder / "tokenizer.json").rename(hub.folder / "words.txt")
    (hub.folder / "model.safetensors").rename(hub.folder / "other.safetensors")
    edit_json(hub.folder / "config.json", transformers_weights="other.safetensors")
    first = weight_files()
    hub.requests.clear()
    assert weight_files() == first and hub.requests == []


def test_a_model_with_medusa_heads_beside_it_needs_no_network_without_them(hub):
    (hub.folder / "medusa_lm_head.safetensors").touch()
    first = weight_files()
    hub.stop()
    assert weight_files() == first


def test_ctrl_c_does_not_wait_for_the_weights_to_arrive(hub):
    checkpoint, stopped, was_held = open_checkpoint(NAME), threading.Event(), []

    def interrupt(filename):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        was_held.append(stopped.wait(5))

    hub.before_sending = interrupt
    with pytest.raises(KeyboardInterrupt):
        checkpoint.weights()
    assert not was_held
    stopped.set()


@pytest.mark.parametrize("filename", ["generation_config.json", "model.safetensors"])
def test_an_interrupted_download_is_named_and_the_next_try_completes_it(hub, filename):
    hub.interrupted = filename
    message = refusal(lambda: open_checkpoint(NAME).weights())
    assert re.match(f"Cannot download ({filename} of )?{NAME} .*try again", message)
    hub.interrupted = None
    checkpoint = open_checkpoint(NAME)
    assert checkpoint.eos_ids == {258}
    assert len(checkpoint.weights()) == 21


def test_following_the_advice_mends_a_damaged_cache(hub):
    path = open_checkpoint(NAME).fetch("model.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert f"Delete {path.resolve()} and" in refusal(open_checkpoint(NAME).weights)
    path.resolve().unlink()
    assert len(open_checkpoint(NAME).weights()) == 21


def test_gated(hub):
    hub.gated = True
    assert re.match(f"{NAME} is gated.*HF_TOKEN", refusal(lambda: open_checkpoint(NAME)))


@pytest.mark.parametrize("name", ["owner/typo", "owner/model.git"])
def test_unknown(hub, name):
    message = refusal(lambda: open_checkpoint(name))
    assert re.match(f"{name} is neither a folder nor a model.*spelling", message)


def test_a_path_object_is_never_looked_up_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "neither a folder" in refusal(lambda: open_checkpoint(Path(NAME)))
    assert hub.requests == []


def test_no_network_and_a_cold_cache(hub):
    hub.stop()
    assert re.match(f"Cannot download {NAME}.*network", refusal(lambda: open_checkpoint(NAME)))


def test_offline_mode_names_what_is_not_cached(hub, monkeypatch):
    (hub.folder / "vocab.json").touch()
    weight_files()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = refusal(lambda: open_checkpoint(NAME).fetch("vocab.json"))
    assert re.match(f"vocab.json of {NAME} is not in the cache.*HF_HUB_OFFLINE", message)
    weight_files()[0].unlink()
    assert re.search("is not in the cache.*HF_HUB_OFFLINE", refusal(weight_files))


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").touch()
    assert re.match(f"Cannot save {NAME}.*HF_HOME", refusal(lambda: open_checkpoint(NAME)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["model-Q4_K_M.gguf"], "only GGUF.*colon and one of 'Q4_K_M'"),
        (["adapter_config.json", "adapter_model.safetensors"], "only a PEFT adapter"),
        (["config.json", "pytorch_model.bin"], "only pickle"),
    ],
)
def test_other_formats_are_refused_without_downloading_them(hub, files, cause):
    shutil.rmtree(hub.folder)
    hub.folder.mkdir()
    for name in files:
        write_json(hub.folder / name, {})
    assert re.search(cause, refusal(lambda: open_checkpoint(NAME).weights()))
    assert hub.downloaded() <= {"config.json"}


def download(hub, *filenames, revision=None):
    """As another program does, which records no listing."""
    for filename in filenames or os.listdir(hub.folder):
        huggingface_hub.hf_hub_download(
            NAME, filename, revision=revision, cache_dir=os.environ["HF_HUB_CACHE"]
        )


@pytest.mark.parametrize("refused", ["/", "/resolve/"], ids=["everything", "downloads"])
@pytest.mark.parametrize(
    ("status", "said", "cause"),
    [
        (429, "Slow down", "429.*rate limit.*Wait"),
        (401, "Invalid credentials in Authorization header", "401.*token.*hf auth login"),
        (401, "The token is expired", "401.*token is wrong or has expired"),
        (403, "The token lacks a permission", "403 'The token lacks a permission'.*HF_TOKEN"),
        (503, "Maintenance", "503.*Try again later"),
    ],
)
def test_a_refusal_by_the_hub_is_named(hub, monkeypatch, refused, status, said, cause):
    download(hub, "config.json")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    hub.refusal, hub.refused = (status, {"X-Error-Message": said}), refused
    message = refusal(lambda: forerun.load(NAME))
    assert re.search(cause, message) and "hf_made_up" not in message


@pytest.mark.parametrize("cached", [["config.json"], ["config.json", "model.safetensors"]])
def test_following_the_advice_leaves_a_vanished_commit(hub, cached):
    download(hub, *cached)
    hub.refusal, hub.refused = (404, {"X-Error-Code": "RevisionNotFound"}), hub.commit
    hub.commit = "b" * 40
    message = refusal(lambda: forerun.load(NAME))
    assert "no longer has" in message and f"`hf download {NAME} config.json`" in message
    download(hub, "config.json")
    assert len(open_checkpoint(NAME).weights()) == 21


@pytest.mark.parametrize("opened", [False, True], ids=["config", "all but the weights"])
def test_a_whole_snapshot_stands_in_for_a_newer_part_of_one(hub, caplog, monkeypatch, opened):
    old = weight_files()
    hub.commit = "b" * 40
    download(hub, "config.json")
    if opened:
        assert open_checkpoint(NAME).folder.name == hub.commit
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert weight_files() == old
    hub.refusal = 429, {}
    assert weight_files() == old
    assert re.search(f"Using commit aaaaaaa of {NAME}, .* cache: .*rate limit", caplog.text)
    hub.refusal = None
    assert weight_files()[0].parent.name == hub.commit


def test_the_newest_whole_snapshot_fetched_by_its_hash_loads_offline(hub, caplog, monkeypatch):
    (hub.folder / "model.safetensors").rename(hub.folder / "part.safetensors")
    index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
    write_json(hub.folder / "model.safetensors.index.json", index)
    snapshots = Path(os.environ["HF_HUB_CACHE"], "models--owner--model", "snapshots")
    for age, letter in enumerate("cab"):
        hub.commit = letter * 40
        download(hub, revision=hub.commit)
        if letter == "c":
            (snapshots / hub.commit / "part.safetensors").unlink()
        os.utime(snapshots / hub.commit, (0, 100 - age))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weight_files() == (snapshots / ("a" * 40) / "part.safetensors",)
    assert "with whichever of its files are in the cache" in caplog.text


def test_a_part_of_a_model_is_not_taken_for_whole_when_the_hub_gives_no_tree(hub):
    download(hub, "config.json", "model.safetensors")
    hub.refusal, hub.refused = (429, {}), "/tree/"
    assert open_checkpoint(NAME).eos_ids == {258}


def test_a_cached_config_serves_whoever_needs_no_more(hub):
    download(hub, "config.json")
    hub.stop()
    assert open_checkpoint(NAME, config_only=True).config["hidden_size"] == 64
    assert "network" in refusal(lambda: open_checkpoint(NAME))


def test_an_adapter_beside_the_weights_is_refused_before_they_download(hub):
    write_json(hub.folder / "adapter_config.json", {})
    for _ in "cold", "warm":
        assert "merge_and_unload" in refusal(lambda: forerun.load(NAME))
    assert not {"adapter_config.json", "model.safetensors"} & set(hub.downloaded())


def test_pickled_heads_are_not_downloaded(hub, tiny_target):
    (hub.folder / "model.safetensors").rename(hub.folder / "medusa_lm_head.pt")
    write_json(hub.folder / "config.json", {"medusa_num_heads": 1})
    assert "convert it" in refusal(lambda: forerun.load(tiny_target, draft=NAME))
    assert "medusa_lm_head.pt" not in hub.downloaded()


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "~/x"},
        {"XDG_CACHE_HOME": "/x", "HF_HOME": "$HOME/y"},
        {"HF_HOME": "/y", "HUGGINGFACE_HUB_CACHE": "/z"},
        {"HUGGINGFACE_HUB_CACHE": "/z", "HF_HUB_CACHE": "~/w"},
    ],
)
def test_the_cache_is_where_the_hub_library_puts_it(monkeypatch, variables):
    for name in "XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE":
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cache_folder() == Path(runpy.run_path(constants.__file__)["HF_HUB_CACHE"])
