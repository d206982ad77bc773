import os

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from forerun.checkpoint.source import open_checkpoint
from forerun.errors import ForerunError
from tests.tiny import edit_json, make_checkpoint, save_tensors, write_json

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tiny_target, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_target)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    return tmp_path


def test_shards_are_read_and_a_stray_file_is_not(sharded, tiny_target):
    save_tensors(sharded / "consolidated.safetensors", {"model.norm.weight": np.zeros(64)})
    (sharded / "model-00009-of-00009.safetensors").write_bytes(b"left over")
    weights, whole = open_checkpoint(sharded).weights(), open_checkpoint(tiny_target).weights()
    assert len({tensor.path for tensor in weights.values()}) > 1
    assert set(weights) == set(whole)
    for name in whole:
        np.testing.assert_array_equal(weights[name].read(), whole[name].read())


def test_one_file_wins_over_a_stale_index_as_in_transformers(tmp_path):
    write_json(make_checkpoint(tmp_path) / INDEX, {"weight_map": {"a": "gone.safetensors"}})
    weights = open_checkpoint(tmp_path).weights()
    assert {tensor.path for tensor in weights.values()} == {tmp_path / "model.safetensors"}


def test_a_missing_shard_is_named(sharded):
    shard = min(sharded.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(ForerunError, match=f"lacks {shard.name}.*Download"):
        open_checkpoint(sharded).weights()


@pytest.mark.parametrize("shard", ["../a.safetensors", "{}/a.safetensors", "a.bin", None])
def test_an_index_names_only_safetensors_in_its_folder(tmp_path, shard):
    folder = make_checkpoint(tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "a.safetensors")
    (folder / "a.bin").touch()
    write_json(folder / INDEX, {"weight_map": {"a": shard and shard.format(tmp_path)}})
    with pytest.raises(ForerunError, match="not a safetensors file in the model's folder"):
        open_checkpoint(folder).weights()


@pytest.mark.parametrize(
    ("in_config", "generation_config", "expected"),
    [
        (None, None, set()),
        (0, None, {0}),
        (2.0, None, {2}),
        (None, {"eos_token_id": [7, 9]}, {7, 9}),
        (2, {"eos_token_id": [7, 9]}, {7, 9}),
        ([2, 3], {"temperature": 0.6}, {2, 3}),
        (-1, None, set()),
    ],
)
def test_eos_ids(tmp_path, in_config, generation_config, expected):
    make_checkpoint(tmp_path, eos_token_id=in_config, generation_config=generation_config)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.eos_ids == expected
    assert checkpoint.generation_config == (generation_config or {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    path = make_checkpoint(tmp_path) / "config.json"
    expected = open_checkpoint(tmp_path).config
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert open_checkpoint(tmp_path).config == expected


def test_quantised_models_open_since_the_torch_back_end_may_read_them(tmp_path):
    edit_json(make_checkpoint(tmp_path) / "config.json", quantization_config={"bits": 4})
    assert open_checkpoint(tmp_path).config["quantization_config"] == {"bits": 4}


def test_medusa_heads_open_without_a_tokenizer(tmp_path):
    write_json(tmp_path / "config.json", {"medusa_num_heads": 2})
    heads = tmp_path / "medusa_lm_head.safetensors"
    heads.touch()
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.fetch(heads.name) == heads
    assert not checkpoint.has("tokenizer.json")
    with pytest.raises(ForerunError, match=r"Medusa heads.*--draft"):
        checkpoint.weights()


def test_a_folder_wins_over_a_hub_id_and_may_start_with_a_tilde(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path / "owner" / "名前 1")
    (tmp_path / "owner" / "model").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_checkpoint("owner/model").folder.samefile(folder)
    assert open_checkpoint("~/owner/名前 1/").folder == folder


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "names no model"),
        (None, "names no model"),
        ("./missing", "neither a folder nor a hub id"),
        ("a/b/c", "neither a folder nor a hub id"),
        ("two\nlines\0", "neither a folder nor a hub id"),
        ("x" * 5000, "neither a folder nor a hub id"),
        ("model.gguf", "does not start as a GGUF file"),
        ("models/missing.gguf", "no file 'models/missing.gguf'"),
        (os.devnull, "not a regular file"),
        ("config.json", "not a GGUF file.*give the folder"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_name_that_is_no_model(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").touch()
    (tmp_path / "config.json").touch()
    with pytest.raises(ForerunError, match=cause) as caught:
        open_checkpoint(name)
    assert "\n" not in str(caught.value)


def test_a_broken_link_is_not_taken_for_an_absent_file(tmp_path):
    (make_checkpoint(tmp_path) / "generation_config.json").symlink_to("nowhere")
    with pytest.raises(ForerunError, match=r"generation_config\.json is a broken link"):
        open_checkpoint(tmp_path)
