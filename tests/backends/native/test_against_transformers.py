"""In f32 the two differ only in the order of their sums.

That is a few units of 2^-24 for each product, growing with the square root of the width and with
depth. The tolerances are 1e-4 for the tiny models and 1e-3 for the real one, whose logits reach 40.
A misread option moves logits by a hundred times more, as the last test shows.
"""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from forerun.backends.torch.device import using_threads
from forerun.checkpoint.weights import Tensor
from tests.cases import slow
from tests.native import open_model, random_tokens, score
from tests.tiny import FAMILIES, edit_json, make_checkpoint, make_family

TOKENS = random_tokens(150)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {
    "llama": {},
    "biases": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 100},
    "tied, no groups": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "explicit head_dim": {"head_dim": 24, "num_key_value_heads": 1},
    "stored in bf16": {"dtype": "bf16"},
    "stored in f16": {"dtype": "f16"},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "llama3 rope": {"rope_scaling": LLAMA3},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 8},
    "qwen2 yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "window off": {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 128},
    "heads wider than a chunk": {"model_type": "qwen3", "head_dim": 600, "num_attention_heads": 2},
    "gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "smollm3 window": {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 8,
    },
    "phi3 without longrope": {"model_type": "phi3", "intermediate_size": 100},
    **{f"all of {family}": {"model_type": family, **config} for family, config in FAMILIES.items()},
    "window in one layer": {
        "model_type": "qwen3",
        "sliding_window": 70,
        "use_sliding_window": True,
        "max_window_layers": 1,
    },
}


@using_threads(1)
def reference(name, tokens):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("case", CASES)
def test_tiny_checkpoints(tmp_path, case):
    folder = make_checkpoint(tmp_path, **CASES[case])
    model = open_model(folder, "f32")
    assert model.info.backend == "native"
    actual = score(model, TOKENS, 37)
    np.testing.assert_allclose(actual, reference(folder, TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "text_config", "vision_config"),
    [
        ("gemma3", "gemma3_text", {"image_size": 32, "patch_size": 8}),
        ("mistral3", "ministral3", {"model_type": "pixtral", "head_dim": 8}),
        ("llava", "llama", {"model_type": "clip_vision_model"}),
    ],
)
@pytest.mark.parametrize("tied", [False, *slow(True)])
@pytest.mark.parametrize("published_names", [True, False])
@pytest.mark.slow
def test_a_multimodal_checkpoint_loads_as_its_text_model(
    tmp_path, caplog, monkeypatch, family, text_config, vision_config, tied, published_names
):
    # transformers leaves the final cap out of Gemma 3 with images.
    changes = {"tie_word_embeddings": tied, "final_logit_softcapping": None}
    text = AutoModelForCausalLM.from_pretrained(make_family(tmp_path, text_config, **changes))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        family,
        text_config=text.config.to_dict(),
        vision_config={**vision_config, **sizes, "num_hidden_layers": 1},
        tie_word_embeddings=tied,
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=published_names)
    with torch.inference_mode(), using_threads(1):
        expected = whole(torch.tensor([TOKENS])).logits[0].numpy()

    read, read_rows = set(), Tensor.read_rows
    monkeypatch.setattr(Tensor, "read_rows", lambda t, *a: read.add(t.name) or read_rows(t, *a))
    model = open_model(tmp_path)
    assert model.info.backend == "native"
    np.testing.assert_allclose(score(model, TOKENS), expected, rtol=0, atol=1e-4)
    assert all("language_model" in name or "lm_head" in name for name in read)
    assert "no place" not in caplog.text
    on_torch = open_model(tmp_path, backend="torch", threads=1)
    np.testing.assert_allclose(score(on_torch, TOKENS), expected, rtol=0, atol=1e-4)


def test_each_matrix_keeps_the_format_that_it_was_stored_in(tmp_path):
    folder = make_checkpoint(tmp_path, attention_bias=True)
    uniform = open_model(folder).info.weight_bytes
    tensors = load_file(folder / "model.safetensors")
    narrow = [name for name in tensors if "k_proj.w" in name or "1.mlp.up" in name]
    tensors |= {name: tensors[name].astype(np.float16) for name in narrow}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = open_model(folder)
    assert model.info.weight_bytes == uniform - (2 * 32 + 128) * 64 * 2
    np.testing.assert_allclose(score(model, TOKENS), reference(folder, TOKENS), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_smollm2(small_model):
    tokens = [1, 4093, 198, 5230, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198, 504]
    actual = score(open_model(small_model, "f32"), tokens)
    np.testing.assert_allclose(actual, reference(small_model, tokens), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "error"), [("f16", 0.003), ("bf16", 0.02), ("q8", 0.04), ("q4", 0.3)]
)
def test_smaller_dtypes_stay_near(tiny_target, dtype, error):
    exact = reference(tiny_target, TOKENS)
    difference = score(open_model(tiny_target, dtype), TOKENS) - exact
    assert np.linalg.norm(difference) < error * np.linalg.norm(exact)


def test_the_tolerance_would_catch_a_window_that_is_one_off(tmp_path):
    folder = make_checkpoint(tmp_path, model_type="mistral", sliding_window=70)
    expected = reference(folder, TOKENS)
    edit_json(folder / "config.json", sliding_window=71)
    assert np.abs(score(open_model(folder), TOKENS) - expected).max() > 1e-2
