"""In f32 the two differ only in the order of their sums.

That is a few units of 2^-24 for each product, growing with the square root of the width and with
depth. The tolerances are 1e-4 for the tiny models and 1e-3 for the real one, whose logits reach 40.
A misread option moves logits by a hundred times more, as the last test shows.
"""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.native import open_model, random_tokens, score
from tests.tiny import edit_json, make_checkpoint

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
    "window in one layer": {
        "model_type": "qwen3",
        "sliding_window": 70,
        "use_sliding_window": True,
        "max_window_layers": 1,
    },
}


def reference(name, tokens):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("case", CASES)
def test_tiny_checkpoints(tmp_path, case):
    folder = make_checkpoint(tmp_path, **CASES[case])
    actual = score(open_model(folder, "f32"), TOKENS, 37)
    np.testing.assert_allclose(actual, reference(folder, TOKENS), rtol=0, atol=1e-4)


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
