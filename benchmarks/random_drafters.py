"""Folders with the sizes of published models and their drafters, and random weights in bf16.

The output layers favour low token ids, as text in English does.
"""

import itertools
import json
import math
import string
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

from forerun.models.describe import describe
from forerun.models.drafts import assistant, dflash, eagle3, mtp
from forerun.models.fields import Fields
from forerun.models.spec import Linear, ModelSpec, Norm, parts_of
from tests.tiny import byte_tokenizer, write_json

COMMON_TOKENS = 20_000
_PADDING = 256  # ids with no text, as published models have
_ROWS = 1021  # of a matrix are random, and then repeat, each time turned by one column

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
}
_GEMMA = {"model_type": "gemma4_text", "num_key_value_heads": 1}
_SLIDING, _FULL = "sliding_attention", "full_attention"
TARGETS: dict[str, dict[str, Any]] = {
    "Qwen3-4B": _QWEN3 | {"num_hidden_layers": 36},
    "Qwen3.5-4B": {"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216},
    "Gemma-4-E2B": _GEMMA
    | {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": ([_SLIDING] * 4 + [_FULL]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
# The target, and the drafter's config if it has one of its own.
DRAFTERS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "DSpark": (
        "Qwen3-4B",
        _QWEN3
        | {
            "architectures": ["Qwen3DSparkModel"],
            "num_hidden_layers": 5,
            "target_layer_ids": [1, 9, 17, 25, 33],
            "block_size": 7,
            "mask_token_id": 151_669,
            "markov_rank": 256,
            "enable_confidence_head": True,
        },
    ),
    "EAGLE-3": (
        "Qwen3-4B",
        _QWEN3
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "draft_vocab_size": 32_000,
        },
    ),
    "MTP": ("Qwen3.5-4B", None),
    "assistant": (
        "Gemma-4-E2B",
        {
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": 1536,
            "use_ordered_embeddings": True,
            "text_config": _GEMMA
            | {
                "hidden_size": 256,
                "intermediate_size": 2048,
                "num_attention_heads": 4,
                "num_hidden_layers": 4,
                "layer_types": [_SLIDING] * 3 + [_FULL],
            },
        },
    ),
}


def make(name: str, folder: Path) -> tuple[Path, Path | str]:
    """The target's folder and the value for --draft. What is already there is kept."""
    target_name, config = DRAFTERS[name]
    target = {**TARGETS[target_name], "tie_word_embeddings": False, "dtype": "bfloat16"}
    spec = describe(target, target_name)
    layer = mtp.describe(Fields(target, target_name), ["mtp.fc.weight"])
    _write(folder / target_name, target, (spec, layer and layer[0]), {})
    _tokenizer(spec.vocab_size - _PADDING).save(str(folder / target_name / "tokenizer.json"))
    if config is None:
        return folder / target_name, "mtp"
    return folder / target_name, _write_drafter(folder / name, config, spec)


def make_for(target: dict[str, Any], name: str, folder: Path) -> Path:
    """DSpark or EAGLE-3, at the sizes of another target."""
    spec, config = describe(target, name), dict(DRAFTERS[name][1] or {})
    config |= {key: target.get(key) for key in _QWEN3 if key != "model_type"}
    config["head_dim"] = target["hidden_size"] // target["num_attention_heads"]
    if name == "DSpark":
        config |= {"target_layer_ids": None, "mask_token_id": 0}
    return _write_drafter(folder, config, spec)


def _write_drafter(folder: Path, config: dict[str, Any], target: ModelSpec) -> Path:
    fields, integers = Fields(config, folder.name), {}
    if "backbone_hidden_size" in config:
        own: Any = assistant.attached(assistant.describe(fields), target)
        integers[own.clusters.ordering] = np.random.default_rng(0).permutation(target.vocab_size)
    else:
        own = (dflash if "block_size" in config else eagle3).describe(fields, len(target.layers))
    if own.offsets:
        integers[own.offsets] = np.zeros(own.lm_head.outputs, np.int64)
    _write(folder, config, own, integers)
    return folder


def _tokenizer(size: int) -> Tokenizer:
    """Bytes, and then words of four letters."""
    tokenizer = byte_tokenizer(())
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    tokenizer.model = BPE(
        tokenizer.get_vocab() | dict(zip(words, range(256, size), strict=False)), []
    )
    return tokenizer


def _write(folder: Path, config: dict[str, Any], spec: Any, integers: dict[str, Any]) -> None:
    if (folder / "config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    header, values, end = {}, [], 0
    for name, dtype, shape, pieces in _tensors(spec, integers):
        size = math.prod(shape) * (2 if dtype == "BF16" else 8)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
        values.append(pieces)
    with (folder / "model.safetensors").open("wb") as file:
        encoded = json.dumps(header).encode()
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.writelines(piece.tobytes() for pieces in values for piece in pieces)
    write_json(folder / "config.json", config)


def _tensors(spec: Any, integers: dict[str, Any]) -> Iterator[tuple[str, str, Any, Any]]:
    for name, part in {part.name: part for part in parts_of(spec) if part.name}.items():
        if isinstance(part, Linear):
            shape = part.within[1] if part.within else part.outputs, part.inputs
            yield f"{name}.weight", "BF16", shape, _matrix(name, *shape)
            if part.bias:
                yield f"{name}.bias", "BF16", shape[:1], [_bf16(np.zeros(shape[0]))]
        else:
            shape = (part.size,) if isinstance(part, Norm) else part.shape
            value = 1 - part.offset if isinstance(part, Norm) else 1 - 3 * name.endswith("A_log")
            yield f"{name}.weight", "BF16", shape, [_bf16(np.full(shape, value))]
    for name, values in integers.items():
        yield name, "I64", values.shape, [values]


def _matrix(name: str, rows: int, inputs: int) -> Iterator[np.ndarray]:
    sample = np.random.default_rng(zlib.crc32(name.encode())).standard_normal((_ROWS, inputs))
    scales = (4, 1) if name == "lm_head" else (1, 1)
    common, rare = (_bf16(scale * inputs**-0.5 * sample) for scale in scales)
    for turn, first in enumerate(range(0, rows, _ROWS)):
        yield np.roll(common if first < COMMON_TOKENS else rare, turn, 1)[: rows - first]


def _bf16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
