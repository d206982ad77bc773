"""Folders with the sizes of published models and their drafters, and random weights in bf16.

The output layers favour low token ids, as text in English does.
"""

import itertools
import json
import math
import string
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

from forerun.models.describe import describe
from forerun.models.spec import Linear, ModelSpec, Norm, parts_of
from tests.drafters.tapped.published import Case, drafter_shapes, mtp_shapes
from tests.tiny import byte_tokenizer, write_json

COMMON_TOKENS = 20_000
_PADDING = 256  # ids with no text, as published models have
_ROWS = 1021  # of a matrix are random, and then repeat, each time turned by one column

_Tensor = tuple[str, str, tuple[int, ...], Iterable[np.ndarray]]  # name, dtype, shape and pieces

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_GEMMA = {"model_type": "gemma4_text", "vocab_size": 262_144, "num_key_value_heads": 1}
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
            "num_centroids": 2048,
            "text_config": _GEMMA
            | {
                "tie_word_embeddings": True,
                "hidden_size": 256,
                "hidden_size_per_layer_input": 0,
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
    layer = mtp_shapes(target) if config is None else {}
    # Qwen3.5's norms multiply by 1 + their weight.
    mtp = _weights({f"mtp.{name}": shape for name, shape in layer.items()}, norm=0)
    _write(folder / target_name, target, itertools.chain(_target_tensors(spec), mtp))
    _tokenizer(spec.vocab_size - _PADDING).save(str(folder / target_name / "tokenizer.json"))
    if config is None:
        return folder / target_name, "mtp"
    return folder / target_name, _write_drafter(folder / name, config)


def make_for(target: dict[str, Any], name: str, folder: Path) -> Path:
    """DSpark or EAGLE-3, at the sizes of another target."""
    config = dict(DRAFTERS[name][1] or {})
    config |= {
        key: target.get(key) for key in _QWEN3 if key not in ("model_type", "tie_word_embeddings")
    }
    config["head_dim"] = target["hidden_size"] // target["num_attention_heads"]
    if name == "DSpark":
        config |= {"target_layer_ids": None, "mask_token_id": 0}
    return _write_drafter(folder, config)


def _write_drafter(folder: Path, config: dict[str, Any]) -> Path:
    if "backbone_hidden_size" in config:
        case = Case("assistant", config)
    else:
        kind, taps = ("dspark", 5) if "block_size" in config else ("eagle3", 3)
        case = Case(kind, config, own=("embed_tokens", "lm_head"), taps=taps)
    shapes, token_maps = drafter_shapes(case)
    if "d2t" in token_maps:  # the lowest ids, which are those that the output layers favour
        token_maps = {"d2t": np.zeros_like(token_maps["d2t"])}
    integers = ((name, "I64", ids.shape, [ids]) for name, ids in token_maps.items())
    _write(folder, config, itertools.chain(_weights(shapes, norm=1), integers))
    return folder


def _tokenizer(size: int) -> Tokenizer:
    """Bytes, and then words of four letters."""
    tokenizer = byte_tokenizer(())
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    tokenizer.model = BPE(
        tokenizer.get_vocab() | dict(zip(words, range(256, size), strict=False)), []
    )
    return tokenizer


def _write(folder: Path, config: dict[str, Any], tensors: Iterable[_Tensor]) -> None:
    if (folder / "config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    header, values, end = {}, [], 0
    for name, dtype, shape, pieces in tensors:
        size = math.prod(shape) * (2 if dtype == "BF16" else 8)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
        values.append(pieces)
    with (folder / "model.safetensors").open("wb") as file:
        encoded = json.dumps(header).encode()
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.writelines(piece.tobytes() for pieces in values for piece in pieces)
    write_json(folder / "config.json", config)


def _target_tensors(spec: ModelSpec) -> Iterator[_Tensor]:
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


def _weights(shapes: dict[str, tuple[int, ...]], norm: float) -> Iterator[_Tensor]:
    """`norm` fills those that are not matrices."""
    for name, shape in shapes.items():
        if len(shape) == 2:
            yield name, "BF16", shape, _matrix(name.removesuffix(".weight"), *shape)
        else:
            yield name, "BF16", shape, [_bf16(np.full(shape, norm))]


def _matrix(name: str, rows: int, inputs: int) -> Iterator[np.ndarray]:
    sample = np.random.default_rng(zlib.crc32(name.encode())).standard_normal((_ROWS, inputs))
    scales = (4, 1) if name == "lm_head" else (1, 1)
    common, rare = (_bf16(scale * inputs**-0.5 * sample) for scale in scales)
    for turn, first in enumerate(range(0, rows, _ROWS)):
        yield np.roll(common if first < COMMON_TOKENS else rare, turn, 1)[: rows - first]


def _bf16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
