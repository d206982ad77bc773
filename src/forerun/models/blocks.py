"""The parts of a Llama-like decoder, under transformers' usual config keys and tensor names.

A family builds its layers from these, and changes what differs with `dataclasses.replace`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from forerun.models.fields import Fields
from forerun.models.rope import context_limits
from forerun.models.spec import Activation, Attention, Layer, Linear, Mlp, ModelSpec, Norm, Rope

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_DTYPES: Mapping[str, str] = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
MAX_LAYERS = 4096  # so that a damaged config is refused, and does not fill the memory
_MAX_HEAD_DIM = 2**16
_MAX_TAPS = 64
_FULL, _SLIDING = "full_attention", "sliding_attention"


def num_layers(config: Fields) -> int:
    return config.count("num_hidden_layers", high=MAX_LAYERS)


def head_dim(config: Fields) -> int:
    hidden_size, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
    if config.values.get("head_dim") is None and hidden_size % (2 * num_heads):
        raise config.invalid("hidden_size", f"an even multiple of the {num_heads} heads")
    size = config.count("head_dim", hidden_size // num_heads, high=_MAX_HEAD_DIM)
    if size % 2:
        raise config.invalid("head_dim", "even")
    return size


def taps(config: Fields, key: str) -> int:
    return config.count(key, high=_MAX_TAPS)


def activation(config: Fields, key: str = "hidden_act") -> Activation:
    name = config.values.get(key, "silu")
    if str(name) not in _ACTIVATIONS:
        raise config.unsupported(key, f"the activation {name!r:.40}")
    return _ACTIVATIONS[name]


def layer_types(config: Fields, known: Collection[str], usual: Callable[[int], str]) -> list[str]:
    """Each layer's type. `usual` gives it where the config has no list."""
    count, kinds = num_layers(config), config.values.get("layer_types")
    if kinds is None:
        return [usual(layer) for layer in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise config.invalid("layer_types", f"a list of {count} layers")
    for kind in kinds:
        if kind not in known:
            raise config.unsupported("layer_types", f"the layer type {kind!r:.40}")
    return list(kinds)


def layer_settings(config: Fields, layer: int) -> Fields:
    """The config, with what `per_layer_config` changes for this layer."""
    changes = config.nested("per_layer_config")
    keys = (key for key in changes.values if str(key).lstrip("0") == str(layer).lstrip("0"))
    return config.holding({**config.values, **changes.nested(next(keys, "")).values})


def windows(
    config: Fields, window: int = 0, slides: Callable[[int], bool] = lambda layer: True
) -> list[int]:
    """Each layer's window, or 0. `slides` says which have one, unless `layer_types` does."""
    kinds = layer_types(
        config, (_FULL, _SLIDING), lambda i: _SLIDING if window and slides(i) else _FULL
    )
    if _SLIDING in kinds and not window:
        raise config.unsupported("layer_types", "sliding layers with no window in use")
    return [window if kind == _SLIDING else 0 for kind in kinds]


def norm(config: Fields, name: str, size: int | None = None, *, offset: float = 0.0) -> Norm:
    return Norm(name, size or config.count("hidden_size"), config.number("rms_norm_eps"), offset)


def attention(
    config: Fields,
    layer: int,
    rope: Rope,
    window: int = 0,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
) -> Attention:
    hidden_size, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
    num_kv_heads, size = config.count("num_key_value_heads", num_heads), head_dim(config)
    if num_heads % num_kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {num_heads} heads")
    prefix = f"model.layers.{layer}.self_attn"
    return Attention(
        pre_norm=norm(config, f"model.layers.{layer}.input_layernorm"),
        q_proj=Linear(f"{prefix}.q_proj", num_heads * size, hidden_size, qkv_bias),
        k_proj=Linear(f"{prefix}.k_proj", num_kv_heads * size, hidden_size, qkv_bias),
        v_proj=Linear(f"{prefix}.v_proj", num_kv_heads * size, hidden_size, qkv_bias),
        o_proj=Linear(f"{prefix}.o_proj", hidden_size, num_heads * size, out_bias),
        head_dim=size,
        scale=size**-0.5,
        rope=rope,
        window=window,
    )


def with_head_norms(attention: Attention, names: Sequence[str] = ("q_norm", "k_norm")) -> Attention:
    """With a norm on each query head and each key head, of the same kind as its `pre_norm`."""
    prefix, size = attention.q_proj.name.rpartition(".")[0], attention.head_dim
    q, k = (replace(attention.pre_norm, name=f"{prefix}.{name}", size=size) for name in names)
    return replace(attention, q_norm=q, k_norm=k)


def mlp(
    config: Fields,
    layer: int,
    *,
    bias: bool = False,
    activation_key: str = "hidden_act",
    name: str = "mlp",
) -> Mlp:
    hidden_size, inner_size = config.count("hidden_size"), config.count("intermediate_size")
    prefix = f"model.layers.{layer}.{name}"
    return Mlp(
        pre_norm=norm(config, f"model.layers.{layer}.post_attention_layernorm"),
        gate_proj=Linear(f"{prefix}.gate_proj", inner_size, hidden_size, bias),
        up_proj=Linear(f"{prefix}.up_proj", inner_size, hidden_size, bias),
        down_proj=Linear(f"{prefix}.down_proj", hidden_size, inner_size, bias),
        activation=activation(config, activation_key),
    )


def decoder(config: Fields, layers: Iterable[Layer]) -> ModelSpec:
    """The layers, between the embeddings and the final norm and output layer."""
    table = config.count("vocab_size"), config.count("hidden_size")
    context, max_context = context_limits(config, config.count("max_position_embeddings"))
    return ModelSpec(
        embed_tokens=Linear("model.embed_tokens", *table),
        layers=tuple(layers),
        norm=norm(config, "model.norm"),
        lm_head=Linear("lm_head", *table),
        tied=config.flag("tie_word_embeddings"),
        context=context,
        max_context=max_context,
        dtype=_DTYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype"))),
    )


def stored_as_one(name: str, parts: Sequence[Linear]) -> list[Linear]:
    """The projections as runs of rows in one tensor."""
    *starts, rows = accumulate((part.outputs for part in parts), initial=0)
    return [
        replace(part, name=name, within=(start, rows))
        for part, start in zip(parts, starts, strict=True)
    ]


def taking_turns(name: str, parts: Sequence[Linear], run: int) -> list[Linear]:
    """Projections of one size in one tensor, which has `run` rows of each in turn."""
    rows, runs = sum(part.outputs for part in parts), (run, run * len(parts))
    return [
        replace(part, name=name, within=(i * run, rows), runs=runs) for i, part in enumerate(parts)
    ]
