"""From transformers' tensors to those that llama.cpp's converter makes of them."""

from collections.abc import Collection
from dataclasses import fields, is_dataclass, replace
from typing import Any

from forerun.models.blocks import stored_as_one
from forerun.models.gguf.dialect import Dialect
from forerun.models.spec import Attention, Linear, ModelSpec, Norm

_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def as_stored(spec: ModelSpec, dialect: Dialect, stored: Collection[str]) -> ModelSpec:
    """The same model, over the tensors named `stored`."""
    in_layer = {**_IN_LAYER, **dialect.tensors}

    def renamed(name: str) -> str:
        layer, _, rest = name.removeprefix("model.layers.").partition(".")
        return _OUTER.get(name) or f"blk.{layer}.{in_layer[rest]}"

    def convert(part: Any) -> Any:
        if isinstance(part, Norm):  # the converter adds any offset to the weights
            return replace(part, name=renamed(part.name), offset=0.0)
        if isinstance(part, Linear):
            return _with_bias(replace(part, name=renamed(part.name)), stored)
        if isinstance(part, tuple) and part and is_dataclass(part[0]):
            return tuple(map(convert, part))
        if not is_dataclass(part) or isinstance(part, type):
            return part
        part = replace(part, **{f.name: convert(getattr(part, f.name)) for f in fields(part)})
        return _attention(part, dialect, stored) if isinstance(part, Attention) else part

    converted: ModelSpec = convert(spec)
    return converted


def _with_bias(linear: Linear, stored: Collection[str]) -> Linear:
    """No key says which projections have one."""
    return replace(linear, bias=f"{linear.name}.bias" in stored)


def _attention(attention: Attention, dialect: Dialect, stored: Collection[str]) -> Attention:
    q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
    if dialect.interleaved:
        q, k = (replace(linear, interleaved=attention.head_dim) for linear in (q, k))
    fused = f"{q.name.rpartition('.')[0]}.attn_qkv"  # by the converter's --fuse-qkv
    if f"{fused}.weight" in stored:
        q, k, v = (_with_bias(linear, stored) for linear in stored_as_one(fused, [q, k, v]))
    return replace(attention, q_proj=q, k_proj=k, v_proj=v)
