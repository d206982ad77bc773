import fcntl
import hashlib
import os

import numpy as np
import pytest

from forerun import _kernels
from forerun.backends.native import matrix
from forerun.checkpoint import store
from tests.native import DTYPES, assert_same_bits, open_model, random_tokens, score
from tests.tiny import make_checkpoint

TOKENS = random_tokens(20)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "packed"))
    monkeypatch.setattr(store, "MIN_BYTES", 0)
    return tmp_path / "packed"


def logits(folder, dtype="q8"):
    return score(open_model(folder, dtype), TOKENS)


def test_a_second_start_packs_nothing_and_gives_the_same_bits(home, tiny_target, monkeypatch):
    expected = {dtype: logits(tiny_target, dtype) for dtype in DTYPES}
    monkeypatch.setattr(matrix, "_fill", None)
    for dtype in DTYPES:
        model = open_model(tiny_target, dtype)
        assert store.mapped_bytes() == model.info.weight_bytes
        assert_same_bits(score(model, TOKENS), expected[dtype])
    assert len(list(home.iterdir())) == len(DTYPES)


def test_new_weights_under_an_old_name_and_date_are_packed_again(home, tmp_path):
    weights = make_checkpoint(tmp_path / "model") / "model.safetensors"
    logits(weights.parent)
    before = weights.stat()
    make_checkpoint(weights.parent, seed=1)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same_bits(logits(weights.parent), logits(make_checkpoint(tmp_path / "new", seed=1)))


def test_a_file_cut_short_is_replaced(home, tiny_target):
    expected = logits(tiny_target)
    (path,) = home.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    assert_same_bits(logits(tiny_target), expected)
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    "damage", ["bit", "page", "last byte", "label", "longer", "empty", "swapped"]
)
def test_damage_is_noticed_and_mended_before_any_pass(
    home, tiny_target, tiny_draft, monkeypatch, caplog, damage
):
    monkeypatch.setattr(store, "_PIECE_BYTES", 4096)
    expected = logits(tiny_target)
    (path,) = home.iterdir()
    whole = path.read_bytes()
    logits(tiny_draft)
    (other,) = set(home.iterdir()) - {path}
    damaged = {
        "bit": whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:],
        "page": whole[:8192] + bytes(4096) + whole[12288:],
        "last byte": whole[:-4113] + bytes([whole[-4113] ^ 128]) + whole[-4112:],
        "label": whole[:-17] + b"x" + whole[-16:],
        "longer": whole + b"\0",
        "empty": b"",
        "swapped": other.read_bytes(),
    }
    path.write_bytes(damaged[damage])
    assert "damaged" not in caplog.text
    assert_same_bits(logits(tiny_target), expected)
    assert f"{path} are damaged" in caplog.text
    assert path.read_bytes() == whole


def test_a_killed_writers_file_goes_at_the_next_start_but_not_a_live_ones(home, tiny_target):
    logits(tiny_target)
    left = {home / f".{'a' * 32}.partial"}
    for path in (*left, home / ".notes.partial"):
        path.touch()
    with store._locked(home, fcntl.LOCK_SH):
        logits(tiny_target)
    assert left < set(home.iterdir())
    logits(tiny_target)
    assert sorted(path.suffix for path in home.iterdir()) == [".packed", ".partial"]
    assert not left & set(home.iterdir())


def test_a_failed_write_leaves_nothing_and_loading_goes_on(home, tiny_target, monkeypatch):
    def full(handle):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert logits(tiny_target).shape == (20, 259)
    assert not list(home.iterdir())


def test_it_can_be_turned_off(home, tiny_target, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, "off")
    monkeypatch.chdir(home.parent)
    logits(tiny_target)
    assert not list(home.parent.iterdir())


def test_old_files_of_ours_make_way_and_no_others(home, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 25)
    home.mkdir()
    older, newer, new = (f"{digit * 32}.packed" for digit in "abc")
    for age, name in enumerate([newer, older, f".{'d' * 32}.partial", "photos.packed"], 1):
        (home / name).write_bytes(bytes(10))
        os.utime(home / name, (0, 1000 - age))
    store.write(home / new, np.zeros(10, np.uint8), home)
    assert {path.name for path in home.iterdir()} == {newer, new, "photos.packed"}


def test_the_version_changes_whenever_packing_does():
    values = (np.arange(40 * 70, dtype=np.float32) * 37 % 101 - 50) / 64
    digest = hashlib.sha256()
    for dtype in DTYPES:
        shape = _kernels.Dtype[dtype], 40, 70
        memory = _kernels.allocate(_kernels.packed_bytes(*shape))
        _kernels.Matrix(memory, *shape).fill(values.view(np.uint8), _kernels.Dtype.f32, 0, 1)
        digest.update(memory)
    assert (store.VERSION, digest.hexdigest()[:16]) == (4, "2e8f980ca7291b6e")
