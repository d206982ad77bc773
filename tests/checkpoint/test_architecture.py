import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forerun.checkpoint.architecture import Architecture, is_native
from forerun.checkpoint.source import Checkpoint
from forerun.errors import ForerunError
from tests.tiny import make_checkpoint

MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3"]
SMALL = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def assert_as_in_transformers(config):
    ours = Architecture.from_config(config, "model")
    theirs = AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    layers = model.model.layers
    attention, rotary = layers[0].self_attn, type(model.model.rotary_emb)(theirs)
    shared_window = theirs.sliding_window if theirs.model_type == "mistral" else None
    expected = {
        "vocab_size": theirs.vocab_size,
        "hidden_size": theirs.hidden_size,
        "intermediate_size": theirs.intermediate_size,
        "num_layers": len(layers),
        "num_heads": theirs.num_attention_heads,
        "num_kv_heads": theirs.num_key_value_heads,
        "head_dim": attention.head_dim,
        "norm_eps": theirs.rms_norm_eps,
        "context": theirs.max_position_embeddings,
        "tied": theirs.tie_word_embeddings,
        "qkv_bias": attention.q_proj.bias is not None,
        "out_bias": attention.o_proj.bias is not None,
        "mlp_bias": layers[0].mlp.up_proj.bias is not None,
        "qk_norm": hasattr(attention, "q_norm"),
        "windows": tuple(
            getattr(layer.self_attn, "sliding_window", shared_window) or 0 for layer in layers
        ),
        "rope_scale": pytest.approx(rotary.attention_scaling),
        "num_parameters": model.num_parameters(),
    }
    assert {key: getattr(ours, key) for key in expected} == expected
    # transformers computes these in f32, and we in f64.
    np.testing.assert_allclose(ours.rope_frequencies, rotary.inv_freq, rtol=2e-6)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_absent_keys_take_the_model_types_own_defaults(model_type):
    assert_as_in_transformers({"model_type": model_type})


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 48, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        {"attention_bias": True, "mlp_bias": True},
        {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0},
        {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1},
        {"sliding_window": None, "use_sliding_window": True, "max_window_layers": 0},
    ],
    ids=str,
)
def test_each_model_type_heeds_the_keys_that_transformers_does(model_type, changes):
    assert_as_in_transformers(SMALL | changes | {"model_type": model_type})


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 500_000, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}},
        {"rope_theta": 100.0, "rope_parameters": {"rope_theta": 1e6}},
        {"rope_scaling": {"type": "linear", "factor": 2.5}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 256},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
        {"rope_scaling": YARN | {"attention_factor": 1.5}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {"num_key_value_heads": None, "head_dim": None},
        {
            "model_type": "qwen3",
            "use_sliding_window": True,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ],
    ids=str,
)
def test_rope_and_layers_as_in_transformers(changes):
    assert_as_in_transformers(SMALL | changes)


def test_yarn_extends_a_context_that_the_config_left_short():
    config = SMALL | {"max_position_embeddings": 1024, "rope_scaling": YARN}
    assert Architecture.from_config(config, "model").context == 4096


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"torch_dtype": "bfloat16"}, "bf16"),
        ({"dtype": "float16"}, "f16"),
        ({"dtype": "float32", "torch_dtype": "float16"}, "f32"),
        ({}, None),
    ],
)
def test_dtype_under_either_key(keys, expected):
    assert Architecture.from_config(SMALL | keys, "model").dtype == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma2"}, "architecture 'gemma2'.*--backend torch"),
        ({"model_type": None}, "model_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*--dtype q8"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq.*--dtype q8"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8.*--dtype q8"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX.*--dtype q8"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classifier"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "novel"}}, "RoPE type 'novel'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "differ between layers"),
        ({"rope_scaling": {"factor": 4}}, "rope_type is missing"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial rotary"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"hidden_size": 130}, "hidden_size is 130"),
        ({"head_dim": 7}, "head_dim is 7"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"vocab_size": "300"}, "vocab_size is '300'"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"layer_types": ["full_attention"]}, "list of 3"),
        ({"layer_types": ["linear_attention"] * 3}, "layer type 'linear_attention'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(changes, cause):
    with pytest.raises(ForerunError, match=cause) as caught:
        Architecture.from_config(SMALL | changes, "my/model")
    assert "my/model" in str(caught.value)


@pytest.mark.parametrize("rope", [LLAMA3, YARN | {"beta_fast": 8, "attention_factor": 1}])
def test_any_value_under_any_key_gives_finite_numbers_or_one_line(rope):
    config = SMALL | {"model_type": "qwen3", "use_sliding_window": True, "rope_scaling": rope}
    extras = ["head_dim", "rope_theta", "layer_types", "sliding_window", "max_window_layers"]
    for value in [None, True, 0, -1, 1, 1e-320, 1e308, 10**400, float("inf"), "a\nb", [[]], {}]:
        edits = [{key: value} for key in [*config, *extras, "hidden_act", "dtype"]]
        for edit in edits + [{"rope_scaling": rope | {key: value}} for key in rope]:
            try:
                architecture = Architecture.from_config(config | edit, "model")
            except ForerunError as error:
                assert "\n" not in str(error)
            else:
                assert np.isfinite([*architecture.rope_frequencies, architecture.rope_scale]).all()


def test_is_native():
    assert all(is_native({"model_type": model_type}) for model_type in MODEL_TYPES)
    assert not any(map(is_native, [{}, {"model_type": "gpt2"}, {"model_type": ["llama"]}]))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("tied", [False, True])
def test_tiny_checkpoints_hold_exactly_what_transformers_expects(tmp_path, model_type, tied):
    folder = make_checkpoint(
        tmp_path,
        model_type=model_type,
        tie_word_embeddings=tied,
        attention_bias=True,
        mlp_bias=True,
    )
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    weights = Checkpoint.open(folder).weights()
    for name, parameter in model.named_parameters():
        np.testing.assert_array_equal(weights[name].read(), parameter.detach())
        assert parameter.std() > 0.01
    assert_as_in_transformers(json.loads((folder / "config.json").read_text()))
