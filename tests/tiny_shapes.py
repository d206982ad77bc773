"""The tensors of tiny checkpoints whose layers are not like Llama's, as transformers names them."""

import copy
import json
from functools import cache

import numpy as np

ALIKE = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text", "phi3", "granite")
ALIKE += ("ministral3",)


def shapes_in_transformers(config):
    return dict(_shapes(json.dumps(config)))


@cache
def _shapes(text):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = json.loads(text)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    return shapes


def one_tensor_for_each_expert(tensors):
    """As Qwen's experts were published, before transformers stacked them."""
    split = {}
    for name, values in tensors.items():
        prefix, _, role = name.rpartition(".")
        if not prefix.endswith(".experts"):
            split[name] = values
            continue
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        for expert, matrices in enumerate(values):
            for own, matrix in zip(roles, np.split(matrices, len(roles)), strict=True):
                split[f"{prefix}.{expert}.{own}.weight"] = matrix
    return split


def in_mxfp4(tensors):
    """gpt-oss's experts as published, with random levels: those, and the floats that they mean."""
    levels = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    rng, packed, floats = np.random.default_rng(0), {}, dict(tensors)
    for name, values in tensors.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            packed[name] = values
            continue
        experts, inputs, outputs = values.shape
        nibbles = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        powers = rng.integers(-7, -4, size=nibbles.shape[:-1])
        packed[f"{name}_blocks"] = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        packed[f"{name}_scales"] = (powers + 127).astype(np.uint8)
        meant = np.ldexp(levels[nibbles], powers[..., None])
        floats[name] = meant.reshape(experts, outputs, inputs).swapaxes(1, 2)
    return packed, floats
