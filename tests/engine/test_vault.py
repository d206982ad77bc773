"""The files of stored prompts: damage, limits, other processes, and what they give away."""

import errno
import fcntl
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest

import forerun
from forerun.backends.interface import Piece
from forerun.backends.prefill import prefill
from forerun.engine import disk
from forerun.engine import vault as module
from forerun.engine.vault import KEY_BYTES, Vault, find_vault, machine_secret
from tests.engine.restarts import OPTIONS, after_restart, cached, total
from tests.engine.test_forgetting import make_chat_model
from tests.native import open_model, random_tokens

TEXT = random_tokens(700)
pytestmark = pytest.mark.usefixtures("vault")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"), "llama")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def from_the_root(vault):
    return [Path(file.path) for file in reversed(vault.files())]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, _: flip(path, 0),
        lambda path, _: flip(path, 5000),
        lambda path, _: flip(path, -1),
        lambda path, _: os.truncate(path, 5000),
        lambda path, _: os.truncate(path, 0),
        lambda path, other: shutil.copyfile(other, path),
        lambda path, _: path.unlink(),
    ],
)
def test_a_damaged_page_is_a_miss_from_there_on_and_is_written_again(folder, vault, spoil):
    after_restart(folder, TEXT)
    spoil(*from_the_root(vault)[5:7])
    assert [cached(folder, TEXT) for _ in "ab"] == [5 * 64, 699]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
@pytest.mark.slow
def test_no_damaged_file_changes_the_reply_of_a_forgetful_model(tmp_path, vault, family):
    folder = make_chat_model(tmp_path / "model", family)
    after_restart(folder, TEXT[:300])
    found = set()
    for path in from_the_root(vault):
        flip(path, 100)
        found.add(cached(folder, TEXT[:300]))
    assert {0, 256, 299} <= found


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_fails_no_request(folder, vault, monkeypatch, caplog, code):
    def failing(*arguments, **options):
        raise OSError(code, os.strerror(code))

    after_restart(folder, TEXT[:400])
    flip(from_the_root(vault)[4], 99)
    for name in "utime", "unlink":
        monkeypatch.setattr(os, name, failing)
    assert [cached(folder, TEXT) for _ in "ab"] == [4 * 64] * 2
    assert os.strerror(code) in caplog.text


def test_a_write_that_fails_half_way_leaves_nothing(folder, vault, tmp_path):
    script = (
        "import forerun, resource, sys\n"
        "engine = forerun.load(sys.argv[1], draft='none')\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))\n"
        "print(len(engine.generate([1] * 300, max_tokens=4).token_ids))"
    )
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "4\n")
    assert "File too large" in done.stderr
    assert [path.name for path in vault.folder.iterdir()] == ["size"]


@pytest.mark.parametrize("variable", ["FORERUN_CACHE", "XDG_STATE_HOME"])
def test_a_folder_that_cannot_be_made_is_named_once(folder, monkeypatch, caplog, variable):
    monkeypatch.setenv(variable, str(folder / "config.json"))
    with forerun.load(folder, draft="none", threads=1) as engine:
        assert all(engine.generate([n] * 300, **OPTIONS).token_ids for n in range(2))
    assert caplog.text.count("could not be kept") == caplog.text.count("config.json") == 1


def test_a_suspended_process_does_not_hold_up_the_exit(folder, vault, monkeypatch, caplog):
    after_restart(folder, TEXT[:300])
    monkeypatch.setattr(module, "_LOCK_WAIT_S", 0.05)
    with (vault.folder / "size").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert cached(folder, TEXT) == 299
    assert "another process has held" in caplog.text


def test_after_a_failure_what_waits_is_dropped(folder, monkeypatch):
    tries, all_asked = [], threading.Event()

    def failing(*arguments):
        tries.append(all_asked.wait(60))
        raise TimeoutError

    monkeypatch.setattr(Vault, "write", failing)
    with forerun.load(folder, draft="none", threads=1) as engine:
        list(engine.generate_many([[n] * 300 for n in range(4)], **OPTIONS))
        all_asked.set()
    assert tries == [True]


def test_a_disk_without_locks_leaks_no_handles(vault, monkeypatch):
    def failing(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", failing)
    before = len(os.listdir("/dev/fd"))
    with pytest.raises(OSError, match="no locks"):
        vault.write(bytes(KEY_BYTES), np.zeros(9, np.uint8), 1)
    assert len(os.listdir("/dev/fd")) <= before


def test_a_stalled_disk_holds_up_no_reply_and_is_given_no_more(folder, vault, monkeypatch):
    stalled, freed, write = threading.Event(), threading.Event(), Vault.write

    def stalling(*arguments):
        stalled.set()
        return freed.wait(60) and write(*arguments)

    monkeypatch.setattr(Vault, "write", stalling)
    with forerun.load(folder, draft="none", threads=1) as engine:
        engine.generate([1] * 300, **OPTIONS)
        assert stalled.wait(60)
        monkeypatch.setattr(disk, "_MOST_BEHIND_S", 1e-9)
        engine.generate([2] * 300, **OPTIONS)
        freed.set()
    assert [cached(folder, [n] * 300) for n in (1, 2)] == [299, 0]


def test_the_least_recently_used_goes_first_and_leaves_before_roots(folder, vault, monkeypatch):
    first, second, third = (random_tokens(1400, seed=seed) for seed in range(3))
    after_restart(folder, first)
    monkeypatch.setenv(module.VARIABLE, str(limit := int(2.6 * total(vault))))
    for text in second, first, third:
        after_restart(folder, text)
        assert total(vault) <= limit
    assert cached(folder, first) == cached(folder, third) == 1399
    assert 64 < cached(folder, second) < 1000


def test_of_a_prompt_that_is_over_the_limit_the_start_is_kept(folder, vault, monkeypatch):
    monkeypatch.setenv(module.VARIABLE, "1MB")
    found = [cached(folder, random_tokens(4000)) for _ in "abc"]
    assert found == [0, *[64 * len(vault.files())] * 2]
    assert 0.9e6 < total(vault) <= 1e6


@pytest.mark.parametrize(("free", "limit"), [(10**12, 8 * 10**9), (3 * 10**10, 3 * 10**9)])
def test_the_default_limit(vault, monkeypatch, free, limit):
    usage = shutil.disk_usage("/")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert vault.limit == limit
    monkeypatch.setenv(module.VARIABLE, "50 GB")
    assert find_vault().limit == 50 * 10**9


@pytest.mark.parametrize("value", ["20", "lots", "-1GB", "1,5GB"])
def test_a_limit_that_is_no_size_is_refused(folder, monkeypatch, value):
    monkeypatch.setenv(module.VARIABLE, value)
    with pytest.raises(forerun.ForerunError, match="FORERUN_PROMPT_CACHE must be off, or a size"):
        forerun.load(folder)


@pytest.mark.parametrize("tally", [b"", b"nonsense", b"9" * 40])
def test_a_spoiled_tally_is_counted_again(vault, tally):
    vault, data = Vault(vault.folder, 10_000), np.zeros(972, np.uint8)
    for used in range(1, 30):
        assert vault.write(os.urandom(KEY_BYTES), data, used * 10**9)
        assert min(used, 9) * 1000 <= total(vault) <= 10_000
        if used % 4 == 0:
            (vault.folder / "size").write_bytes(tally)


def stress(folder, *arguments):
    command = [sys.executable, "-m", "tests.engine.stress", folder, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])


def test_two_processes_write_and_evict_at_once(folder, vault, monkeypatch):
    monkeypatch.setenv(module.VARIABLE, "2MB")
    both, sizes = [stress(folder, "share", seed) for seed in (1, 2)], []
    while any(each.poll() is None for each in both):
        if vault.folder.exists():
            with vault._locked():
                sizes.append(total(vault))
        threading.Event().wait(0.01)
    assert 1.7e6 < max(sizes) <= 2e6
    for each in both:
        counts = json.load(each.stdout)
        assert counts["wrong"] == 0 and counts["restored"] > 3 and counts["cold"] > 3


@pytest.mark.slow
def test_a_hundred_kills_change_no_reply(tmp_path, vault, monkeypatch):
    monkeypatch.setenv(module.VARIABLE, "4MB")
    folder = make_chat_model(tmp_path / "model", "qwen3_5_text")
    counts = json.load(stress(folder, "kill", 100).stdout)
    assert (counts["kills"], counts["wrong"]) == (100, 0)
    assert counts["restored"] > 20 and counts["cut short"] > 10 and total(vault) <= 4e6


def test_the_files_are_the_owners_alone_and_look_like_noise(folder, vault, tmp_path):
    umask = os.umask(0)
    try:
        after_restart(folder, [7] * 700)
    finally:
        os.umask(umask)
    (secret,) = (tmp_path / "state").glob("forerun/*")
    for path in vault.folder, secret.parent, secret, *vault.folder.iterdir():
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    assert (vault.folder / "size").read_text() == f"{total(vault):020}"
    data = b"".join(path.read_bytes() for path in from_the_root(vault))
    assert len(zlib.compress(data, 9)) > len(data) and secret.read_bytes() not in data
    assert len({file.size for file in vault.files()}) == 1  # even a page that is not full
    times = [file.used_ns for file in vault.files()]
    assert set(np.diff(times)) == {0, disk._NS_PER_PAGE}  # and so no message's exact length


def test_on_another_machine_the_same_prompt_finds_and_opens_nothing(folder, vault, monkeypatch):
    after_restart(folder, TEXT)
    before = from_the_root(vault)
    monkeypatch.setenv("XDG_STATE_HOME", str(vault.folder.parent / "elsewhere"))
    assert cached(folder, TEXT) == 0
    for old, new in zip(before, from_the_root(vault), strict=False):
        shutil.copyfile(old, new)
    assert cached(folder, TEXT) == 0


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_the_start_of_a_prompt_opens_nothing_of_its_rest(tmp_path, vault, family):
    """Even with the secret: a page that is not full holds what it would had the text ended."""
    folder = make_chat_model(tmp_path / "model", family)
    after_restart(folder, TEXT)
    cache = (model := open_model(folder)).new_cache()
    prefill(model, cache, TEXT[:699])
    keys = disk._Keys(machine_secret(), (cache.fingerprint, (None, 0)), TEXT[:699])
    _, blanks = model.new_cache().extended(699)
    assert Piece(699, "whole") in blanks
    for piece, blank in blanks.items():
        assert vault.read(keys[piece], blank)
        own = cache.memory.whole_page if piece.kind == "whole" else cache.memory.sliding_page
        np.testing.assert_array_equal(blank, own(piece.length - 1))
