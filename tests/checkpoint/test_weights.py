import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from forerun.checkpoint.safetensors import read_safetensors
from forerun.errors import ForerunError
from tests.tiny import save_tensors

VALUES = np.random.default_rng(0).standard_normal((40, 6), np.float32)


@pytest.fixture
def path(tmp_path):
    save_tensors(tmp_path / "model.safetensors", {"a": VALUES, "b": VALUES[0]})
    return tmp_path / "model.safetensors"


def rewrite_header(path, **changes):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["b"] |= changes
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data[end:])


@pytest.mark.parametrize(
    ("dtype", "torch_dtype"),
    [("f32", torch.float32), ("bf16", torch.bfloat16), ("f16", torch.float16)],
)
def test_values_equal_what_safetensors_saved(tmp_path, dtype, torch_dtype):
    matrix = torch.tensor(VALUES).to(torch_dtype)
    tensors = {"matrix": matrix, "scalar": matrix[0, 0].clone(), "empty": matrix[:0].clone()}
    save_file(tensors, tmp_path / "theirs")
    save_tensors(tmp_path / "ours", {"matrix": VALUES}, dtype)

    weights = read_safetensors([tmp_path / "theirs"])
    assert set(weights) == set(tensors)
    for name, expected in tensors.items():
        tensor = weights.require(name, expected.shape)
        assert tensor.dtype == dtype
        np.testing.assert_array_equal(tensor.read(), expected.float().numpy(), strict=True)
    ours = read_safetensors([tmp_path / "ours"])["matrix"]
    np.testing.assert_array_equal(ours.read(), matrix.float().numpy())


def test_threads_read_rows_into_their_own_buffers(path):
    tensor = read_safetensors([path])["a"]

    def read(start):
        buffer = np.zeros(200, np.uint8)
        raw = tensor.read_rows(start, start + 4, buffer)
        assert np.shares_memory(raw, buffer)
        return raw.view(np.float32).reshape(4, 6)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(np.vstack(list(pool.map(read, range(0, 40, 4)))), VALUES)


@pytest.mark.parametrize(("start", "stop", "size"), [(-1, 1, 99), (39, 41, 99), (0, 2, 47)])
def test_rows_must_fit_the_tensor_and_the_buffer(path, start, stop, size):
    with pytest.raises(ValueError):
        read_safetensors([path])["a"].read_rows(start, stop, np.empty(size, np.uint8))


def test_a_file_cut_anywhere_is_refused_by_name(path):
    data = path.read_bytes()
    for size in [*range(0, len(data), 7), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ForerunError, match=r"model\.safetensors is cut short"):
            read_safetensors([path])


def test_a_file_cut_after_opening_is_not_read_as_garbage(path):
    tensor = read_safetensors([path])["b"]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ForerunError, match="ends inside b"):
        tensor.read()


@pytest.mark.parametrize(
    "changes",
    [
        {"data_offsets": [0, 24]},
        {"data_offsets": [960]},
        {"data_offsets": None},
        {"shape": [5]},
        {"shape": [-2, -3]},
        {"shape": [6.0]},
        {"dtype": 4},
        {"dtype": "F16"},
    ],
    ids=str,
)
def test_a_damaged_header_is_refused(path, changes):
    rewrite_header(path, **changes)
    with pytest.raises(ForerunError, match="damaged header"):
        read_safetensors([path])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\x03\0\0\0" + bytes(64), "GGUF"),
        (b"PK\x03\x04" + bytes(64), "pickle"),
        (b"<!doctype html><title>Sign in</title>", "not a safetensors file"),
        (bytes(4096), "damaged header"),
    ],
    ids=["lfs", "gguf", "pickle", "html", "zeros"],
)
def test_other_files_under_the_name_are_recognised(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ForerunError, match=cause):
        read_safetensors([path])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint32])
def test_quantised_tensors_are_refused_only_when_asked_for(path, dtype):
    save_file({"packed": torch.zeros(4, 8, dtype=dtype), "norm": torch.ones(8)}, path)
    weights = read_safetensors([path])
    assert weights.require("norm", (8,)).read().tolist() == [1] * 8
    for use in (lambda: weights.require("packed", (4, 8)), weights["packed"].read):
        with pytest.raises(ForerunError, match=r"stores packed as .* unquantised model"):
            use()


def test_gptq_tensors_are_recognised(path):
    save_file({"up.qweight": torch.zeros(1, 8, dtype=torch.int32)}, path)
    with pytest.raises(ForerunError, match="AWQ or GPTQ"):
        read_safetensors([path]).require("up.weight", (8, 8))


def test_a_missing_or_misshapen_tensor_is_named(path):
    with pytest.raises(ForerunError, match=r"model\.safetensors have no tensor c"):
        read_safetensors([path]).require("c", (6,))
    with pytest.raises(ForerunError, match=r"a with the shape \(40, 6\).*implies \(6, 40\)"):
        read_safetensors([path]).require("a", (6, 40))


def test_shards_from_different_saves_are_refused(path, tmp_path):
    save_tensors(tmp_path / "other.safetensors", {"b": VALUES[1]})
    with pytest.raises(ForerunError, match="both hold 'b'"):
        read_safetensors([path, tmp_path / "other.safetensors"])
