"""GGUF files with the sizes of published models, and random weights in four bits.

As in Q4_K_M, the matrices are Q4_K, but Q6_K for the output layer and the tables, and for half of
the value and down projections. A token's embedding outweighs what the layers add to it, so tokens
choose their experts nearly independently. Real text shares more of them.
"""

import tempfile
import zlib
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from forerun.models.fields import Fields
from forerun.models.gguf import config
from forerun.models.gguf.conversion import Conversion, usual_names
from forerun.models.spec import Linear, Norm, Values, parts_of
from tests.tiny import edit_json, make_checkpoint
from tests.tiny_gguf import Type, quantize, vocabulary

_COMMON = {"context_length": 32_768, "attention.layer_norm_rms_epsilon": 1e-6}
_QWEN3_5 = {
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "rope.freq_base": 1e7,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
}
# The architecture, the size of the vocabulary, whether the embeddings are tied, and the header.
MODELS: dict[str, tuple[str, int, bool, dict[str, Any]]] = {
    "Qwen3.5-4B": (
        "qwen35",
        248_320,
        True,
        _QWEN3_5
        | {
            "block_count": 32,
            "embedding_length": 2560,
            "feed_forward_length": 9216,
            "attention.head_count": 16,
            "attention.head_count_kv": 4,
            "ssm.time_step_rank": 32,
            "ssm.inner_size": 4096,
        },
    ),
    "Gemma-4-E2B": (
        "gemma4",
        262_144,
        True,
        {
            "block_count": 35,
            "embedding_length": 1536,
            "embedding_length_per_layer_input": 256,
            "feed_forward_length": [6144] * 15 + [12_288] * 20,
            "attention.head_count": 8,
            "attention.head_count_kv": 1,
            "attention.key_length": 512,
            "attention.value_length": 512,
            "attention.key_length_swa": 256,
            "attention.value_length_swa": 256,
            "attention.sliding_window": 512,
            "attention.sliding_window_pattern": [True, True, True, True, False] * 7,
            "attention.shared_kv_layers": 20,
            "rope.dimension_count": 512,
            "rope.dimension_count_swa": 256,
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e4,
            "final_logit_softcapping": 30.0,
        },
    ),
    "Qwen3-30B-A3B": (
        "qwen3moe",
        151_936,
        False,
        {
            "block_count": 16,  # of 48
            "embedding_length": 2048,
            "feed_forward_length": 6144,
            "attention.head_count": 32,
            "attention.head_count_kv": 4,
            "attention.key_length": 128,
            "attention.value_length": 128,
            "rope.freq_base": 1e6,
            "expert_count": 128,
            "expert_used_count": 8,
            "expert_feed_forward_length": 768,
        },
    ),
}
_ROWS = 4096  # made at a time


def write(name: str, path: Path) -> None:
    architecture, vocab_size, tied, own = MODELS[name]
    keys = {f"{architecture}.{key}": value for key, value in (_COMMON | own).items()}
    metadata = Fields({"general.architecture": architecture, **keys}, name)
    family = config.find_family(metadata)
    tables = ["token_embd.weight", *([] if tied else ["output.weight"])]
    factors = {"rope_freqs.weight": [1.0] * 64 + [1e30] * 192} if architecture == "gemma4" else {}
    _, spec = config.translate(family, metadata, dict.fromkeys(tables, (vocab_size,)), factors)
    values = [f"blk.{i}.attn_v.weight" for i in range(len(spec.layers))]
    spec = Conversion(family.GGUF, usual_names(family.GGUF), values).model(spec, len(spec.layers))
    parts = {part.name: part for part in parts_of(spec) if part.name}
    if tied:
        del parts["output"]

    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    for key, value in (keys | _vocabulary(vocab_size)).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    for stored, numbers in factors.items():
        writer.add_tensor(stored, np.float32(numbers))
    for stored, part in parts.items():
        data, kind = _matrix(part, tied) if isinstance(part, Linear) else (_small(part), Type.F32)
        is_bare = stored.endswith(("ssm_a", ".bias"))
        writer.add_tensor(stored if is_bare else f"{stored}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _vocabulary(size: int) -> dict[str, Any]:
    """Bytes, and then pairs and triples of them."""
    with tempfile.TemporaryDirectory() as name:
        folder = make_checkpoint(name, vocab_size=256)
        edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[-1].content }}")
        keys = vocabulary(folder)
    tokens, merges = keys["tokenizer.ggml.tokens"], []
    for i in range(size - 256):
        merges.append(f"{tokens[i // 256]} {tokens[i % 256]}")
        tokens.append(merges[-1].replace(" ", ""))
    return keys | {"tokenizer.ggml.merges": merges, "tokenizer.ggml.token_type": [1] * size}


def _matrix(linear: Linear, tied: bool) -> tuple[np.ndarray, Type]:
    role, seed = linear.name.rpartition(".")[2], zlib.crc32(linear.name.encode())
    height = linear.within[1] if linear.within else linear.outputs
    shape = *([linear.experts] if linear.experts else []), height, -1
    rows, size = max(1, linear.experts) * height, linear.inputs**-0.5
    size *= 0.02 if role.startswith(("attn_output", "ssm_out", "ffn_down")) else 1
    size *= 2 if role in ("token_embd", "output") else 1
    sample = size * np.random.default_rng(seed).standard_normal((min(rows, _ROWS), linear.inputs))
    if role in ("ffn_gate_inp", "per_layer_model_proj"):  # which llama-quantize leaves as they are
        kind = "F32" if role == "ffn_gate_inp" else "BF16"
    elif role.startswith(("attn_v", "ffn_down")):
        kind = "Q6_K" if int(linear.name.split(".")[1]) % 2 else "Q4_K"
    else:
        finer = ("output", "per_layer_token_embd", *(["token_embd"] if tied else []))
        kind = "Q6_K" if role in finer else "Q4_K"
    sample = sample.astype(np.float32)
    pieces = [quantize(sample[: rows - at], kind, seed + at) for at in range(0, rows, _ROWS)]
    return np.concatenate(pieces).reshape(shape), Type[kind]


def _small(part: Norm | Values) -> np.ndarray:
    if isinstance(part, Norm):
        return np.full(part.size, 0.2 if "post_" in str(part.name) else 1, np.float32)
    if part.name.endswith("conv1d"):
        return np.random.default_rng(0).standard_normal(part.shape, np.float32) / 2
    return np.full(part.shape, -0.1 if part.name.endswith("ssm_a") else 1, np.float32)
