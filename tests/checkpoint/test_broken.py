"""Damaged and unusual checkpoints, through `forerun.load`."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import forerun
from tests.tiny import edit_json, letter_tokenizer, make_checkpoint, write_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


def generate(folder, **settings):
    with forerun.load(folder, **{"draft": "none", "threads": 1} | settings) as engine:
        return engine.generate("Why is the sky blue?", max_tokens=24, logprobs=0)


def outcome(reply):
    return [(entry.token_id, entry.logprob) for entry in reply.logprobs]


def assert_refused(folder, cause, **settings):
    with pytest.raises(forerun.ForerunError, match=cause) as caught:
        generate(folder, **settings)
    assert "\n" not in str(caught.value)
    assert str(folder) in str(caught.value)


def edit_tensors(folder, edit):
    tensors = load_file(folder / WEIGHTS)
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)


def shard(folder):
    tensors = load_file(folder / WEIGHTS)
    placement = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for filename in set(placement.values()):
        save_file({k: v for k, v in tensors.items() if placement[k] == filename}, folder / filename)
    write_json(folder / INDEX, {"weight_map": placement})
    (folder / WEIGHTS).unlink()


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "model", generation_config={})


@pytest.mark.parametrize(
    "filename",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS],
)
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file(folder, filename, share):
    data = (folder / filename).read_bytes()
    (folder / filename).write_bytes(data[: int(len(data) * share)])
    assert_refused(folder, f"/{filename} .*Replace it")


@pytest.mark.parametrize("filename", ["config.json", "tokenizer.json", WEIGHTS])
def test_a_missing_file(folder, filename):
    (folder / filename).unlink()
    assert_refused(folder, f"has no {filename}")


def test_a_missing_shard(folder):
    shard(folder)
    (folder / "part-1.safetensors").unlink()
    assert_refused(folder, r"lacks part-1\.safetensors")


@pytest.mark.parametrize(
    ("filename", "cause"),
    [
        ("model-Q4_K_M.gguf", "GGUF.*path of one: 'model-Q4_K_M.gguf'"),
        ("weights.npz", "MLX"),
        ("adapter_model.safetensors", "PEFT adapter.*merge"),
        ("model.safetensors.crdownload", "unfinished download"),
        ("model-00001-of-00002.safetensors", INDEX),
    ],
)
def test_other_files_in_place_of_the_weights(folder, filename, cause):
    (folder / WEIGHTS).rename(folder / filename)
    assert_refused(folder, cause)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_pickle_weights_are_never_loaded(folder, tmp_path, backend):
    class Witness:
        def __reduce__(self):
            return open, (str(tmp_path / "loaded"), "w")

    (folder / WEIGHTS).unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Witness()))
    assert_refused(folder, r"pickle.*pytorch_model\.bin", backend=backend)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 96}, r"mlp.* with the shape .*128.*implies .*96"),
        ({"vocab_size": 300}, r"shape \(259, 64\).*implies \(300, 64\)"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
        ({"model_type": "qwen2"}, r"no tensor .*bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*--dtype q8"),
        ({"quantization": {"bits": 4}}, "MLX"),
        ({"rope_scaling": {"rope_type": "novel"}}, "RoPE type 'novel'"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, cause, backend="native")


def test_layers_that_the_config_leaves_out_earn_a_warning(folder, caplog):
    generate(folder)
    assert "no place" not in caplog.text
    edit_json(folder / "config.json", num_hidden_layers=1)
    generate(folder)
    assert "no place for 9 of the stored tensors, such as 'model.layers.1." in caplog.text


def test_a_quantised_tensor_that_the_config_does_not_mention(folder):
    edit_tensors(folder, lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)}))
    assert_refused(folder, f"stores {UP} as 'i8'")


def test_a_draft_with_another_tokenizer_of_the_same_size(folder, tmp_path, caplog):
    draft = make_checkpoint(tmp_path / "other", tokenizer=letter_tokenizer(259))
    with caplog.at_level("INFO", "forerun"):
        assert outcome(generate(folder, draft=str(draft))) == outcome(generate(folder))
    assert "other (f32, another tokenizer)" in caplog.text


def test_shards_beside_a_stray_file_give_the_same_logits(folder):
    expected = outcome(generate(folder))
    shard(folder)
    save_file({UP: np.zeros((128, 64), np.float32)}, folder / "consolidated.safetensors")
    assert outcome(generate(folder)) == expected


def test_tied_embeddings_stored_once_or_twice_give_the_same_logits(tmp_path):
    folder = make_checkpoint(tmp_path, tie_word_embeddings=True)
    expected = outcome(generate(folder))
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    assert outcome(generate(folder)) == expected
