"""The real huggingface_hub client against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import forerun
from forerun.checkpoint.hub import cache_folder
from forerun.checkpoint.source import Checkpoint
from forerun.errors import ForerunError
from tests.tiny import CHATML, make_checkpoint, write_json

NAME = "owner/model"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.refusal and hub.refused in self.path:
            return self.reply(hub.refusal[0], "", hub.refusal[1])
        if re.match(f"/api/models/{NAME}($|[/?])", self.path):
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            return self.reply(200, json.dumps({"id": NAME, "sha": hub.commit, "siblings": files}))
        if not self.path.startswith(f"/{NAME}/resolve/"):
            return self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        if hub.gated:
            return self.reply(403, "", {"X-Error-Code": "GatedRepo"})
        filename = self.path.rpartition("/")[2]
        body = (hub.folder / filename).read_bytes()
        headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(body).hexdigest()}
        self.reply(200, body, headers, hang_up=filename == hub.interrupted)

    do_HEAD = do_GET

    def reply(self, status, body, headers=None, *, hang_up=False):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:10] if hang_up else body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    commit = "a" * 40
    gated = False
    interrupted = None
    refusal = None  # a status and headers,
    refused = "/"  # for the paths that hold this

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.requests = []

    def downloaded(self):
        return {path.rpartition("/")[2] for path in self.requests if "/resolve/" in path}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(make_checkpoint(tmp_path / "remote", generation_config={"eos_token_id": 258}))
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop()


def refusal(action):
    with pytest.raises(ForerunError) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_only_small_files_and_then_only_indexed_weights_are_downloaded(hub):
    small = {path.name for path in hub.folder.glob("*.json")}
    (hub.folder / "model.safetensors").rename(hub.folder / "part-1.safetensors")
    index = "model.safetensors.index.json"
    write_json(hub.folder / index, {"weight_map": {"lm_head.weight": "part-1.safetensors"}})
    for stray in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "q4.gguf"):
        (hub.folder / stray).write_text(stray)

    checkpoint = Checkpoint.open(NAME)
    assert hub.downloaded() == small
    assert checkpoint.eos_ids == {258}
    assert checkpoint.has("modeling.py") and not checkpoint.has("chat_template.jinja")
    assert checkpoint.weights()["model.norm.weight"].shape == (64,)
    assert hub.downloaded() == small | {index, "part-1.safetensors"}


def test_a_warm_cache_needs_neither_the_network_nor_the_hub_library(hub):
    Checkpoint.open(NAME).weights()
    hub.requests.clear()
    script = (
        "import sys; from forerun.checkpoint.source import Checkpoint; "
        f"print(len(Checkpoint.open({NAME!r}).weights()), 'huggingface_hub' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"21", b"False"]
    assert hub.requests == []


def test_the_cache_stays_readable_to_the_hub_library(hub, tmp_path):
    checkpoint = Checkpoint.open(NAME)
    cached = huggingface_hub.try_to_load_from_cache(NAME, "config.json", tmp_path / "cache")
    assert cached == str(checkpoint.folder / "config.json")
    assert huggingface_hub.scan_cache_dir(tmp_path / "cache").warnings == []


def test_a_cache_that_another_program_half_filled_is_completed(hub, tmp_path):
    huggingface_hub.hf_hub_download(NAME, "config.json", cache_dir=tmp_path / "cache")
    assert Checkpoint.open(NAME).eos_ids == {258}


def test_a_cache_that_another_program_filled_works_without_a_network(hub, tmp_path):
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name, cache_dir=tmp_path / "cache")
    hub.stop()
    checkpoint = Checkpoint.open(NAME)
    assert checkpoint.eos_ids == {258}
    assert len(checkpoint.weights()) == 21


def test_a_model_downloaded_again_is_used_at_its_new_commit(hub, tmp_path):
    Checkpoint.open(NAME)
    hub.commit = "b" * 40
    write_json(hub.folder / "generation_config.json", {"eos_token_id": 256})
    assert Checkpoint.open(NAME).eos_ids == {258}
    huggingface_hub.hf_hub_download(NAME, "config.json", cache_dir=tmp_path / "cache")
    assert Checkpoint.open(NAME).eos_ids == {256}


@pytest.mark.parametrize("filename", ["generation_config.json", "model.safetensors"])
def test_an_interrupted_download_is_named_and_the_next_try_completes_it(hub, filename):
    hub.interrupted = filename
    message = refusal(lambda: Checkpoint.open(NAME).weights())
    assert f"Cannot download {filename} of {NAME}" in message and "try again" in message
    hub.interrupted = None
    checkpoint = Checkpoint.open(NAME)
    assert checkpoint.eos_ids == {258}
    assert len(checkpoint.weights()) == 21


def test_following_the_advice_mends_a_damaged_cache(hub):
    path = Checkpoint.open(NAME).fetch("model.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert f"Delete {path.resolve()} and" in refusal(Checkpoint.open(NAME).weights)
    path.resolve().unlink()
    assert len(Checkpoint.open(NAME).weights()) == 21


def test_gated(hub):
    hub.gated = True
    assert re.match(f"{NAME} is gated.*HF_TOKEN", refusal(lambda: Checkpoint.open(NAME)))


def test_unknown(hub):
    message = refusal(lambda: Checkpoint.open("owner/typo"))
    assert re.match("owner/typo is neither a folder nor a model.*spelling", message)


def test_a_path_object_is_never_looked_up_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "neither a folder" in refusal(lambda: Checkpoint.open(Path(NAME)))
    assert hub.requests == []


def test_no_network_and_a_cold_cache(hub):
    hub.stop()
    assert re.match(f"Cannot download {NAME}.*network", refusal(lambda: Checkpoint.open(NAME)))


def test_offline_mode_names_the_file_that_is_not_cached(hub, monkeypatch):
    Checkpoint.open(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = refusal(Checkpoint.open(NAME).weights)
    assert re.match(f"model.safetensors of {NAME} is not in the cache.*HF_HUB_OFFLINE", message)


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").touch()
    assert re.match("Cannot save config.json.*HF_HOME", refusal(lambda: Checkpoint.open(NAME)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["model-Q4_K_M.gguf"], "only GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "only a PEFT adapter"),
        (["config.json", "pytorch_model.bin"], "only pickle"),
    ],
)
def test_other_formats_are_refused_without_downloading_them(hub, files, cause):
    shutil.rmtree(hub.folder)
    hub.folder.mkdir()
    for name in files:
        write_json(hub.folder / name, {})
    assert cause in refusal(lambda: Checkpoint.open(NAME).weights())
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
    assert len(Checkpoint.open(NAME).weights()) == 21


@pytest.mark.parametrize("opened", [False, True], ids=["config", "all but the weights"])
def test_a_whole_snapshot_stands_in_for_a_newer_part_of_one(hub, caplog, monkeypatch, opened):
    old = Checkpoint.open(NAME).weights().paths
    hub.commit = "b" * 40
    download(hub, "config.json")
    if opened:
        assert Checkpoint.open(NAME).folder.name == hub.commit
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert Checkpoint.open(NAME).weights().paths == old
    hub.refusal = 429, {}
    assert Checkpoint.open(NAME).weights().paths == old
    assert re.search(f"Using commit aaaaaaa of {NAME} from the cache: .*rate limit", caplog.text)
    hub.refusal = None
    assert Checkpoint.open(NAME).weights().paths[0].parent.name == hub.commit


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
    assert Checkpoint.open(NAME).weights().paths == (snapshots / ("a" * 40) / "part.safetensors",)
    assert "without any special_tokens_map.json or chat_template.jinja" in caplog.text


def test_a_cached_config_serves_whoever_needs_no_more(hub):
    download(hub, "config.json")
    hub.stop()
    assert Checkpoint.open(NAME, config_only=True).config["hidden_size"] == 64
    assert "network" in refusal(lambda: Checkpoint.open(NAME))


def test_unused_files_are_named_and_a_copy_of_the_template_is_not(hub, caplog):
    write_json(hub.folder / "chat_template.json", {"chat_template": CHATML})
    write_json(hub.folder / "adapter_config.json", {})
    for _ in "cold", "warm":
        caplog.clear()
        Checkpoint.open(NAME).weights()
        assert "adapter_config.json" in caplog.text and "chat_template" not in caplog.text
    assert "adapter_config.json" not in hub.downloaded()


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
