"""What config.json says about a model of the Llama family."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

from forerun.checkpoint.fields import Fields
from forerun.checkpoint.rope import read_rope
from forerun.errors import ForerunError

# What transformers assumes for a key that config.json leaves out.
_LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
_QWEN2 = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS = MappingProxyType(
    {"llama": _LLAMA, "mistral": _MISTRAL, "qwen2": _QWEN2, "qwen3": _QWEN2 | {"head_dim": 128}}
)
_DTYPES = MappingProxyType({"float32": "f32", "bfloat16": "bf16", "float16": "f16"})
_MAX_LAYERS = _MAX_HEAD_DIM = 4096


def is_native(config: Mapping[str, Any]) -> bool:
    model_type = config.get("model_type")
    return isinstance(model_type, str) and model_type in _DEFAULTS


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    context: int
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int, ...]  # per layer, the positions a token sees, its own included; 0 is all
    rope_frequencies: tuple[float, ...]  # (head_dim / 2,)
    rope_scale: float  # multiplies both cos and sin
    dtype: str | None  # "f32", "bf16" or "f16", if the config names one of them

    @classmethod
    def from_config(cls, config: Mapping[str, Any], name: str) -> Self:
        """Refuses whatever the native back end would misread."""
        if not is_native(config):
            fields = Fields(config, name)
            if not isinstance(config.get("model_type"), str):
                raise fields.invalid("model_type", "the name of an architecture, such as llama")
            raise fields.unsupported(f"the architecture {config['model_type']!r:.40}")
        model_type = config["model_type"]
        fields = Fields({**_DEFAULTS[model_type], **config}, name)
        _refuse_variants(fields)

        hidden_size, num_heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        num_kv_heads = fields.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise fields.invalid("num_key_value_heads", f"a divisor of the {num_heads} heads")
        if fields.values.get("head_dim") is None and hidden_size % (2 * num_heads):
            raise fields.invalid("hidden_size", f"an even multiple of the {num_heads} heads")
        head_dim = fields.count("head_dim", hidden_size // num_heads, high=_MAX_HEAD_DIM)
        if head_dim % 2:
            raise fields.invalid("head_dim", "even")
        num_layers = fields.count("num_hidden_layers", high=_MAX_LAYERS)
        rope = read_rope(fields, head_dim, fields.count("max_position_embeddings"))
        attention_bias = model_type in ("llama", "qwen3") and fields.flag("attention_bias")
        return cls(
            vocab_size=fields.count("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=fields.number("rms_norm_eps"),
            context=rope.context,
            tied=fields.flag("tie_word_embeddings"),
            qkv_bias=attention_bias or model_type == "qwen2",
            out_bias=attention_bias,
            mlp_bias=model_type == "llama" and fields.flag("mlp_bias"),
            qk_norm=model_type == "qwen3",
            windows=_windows(fields, model_type, num_layers),
            rope_frequencies=rope.frequencies,
            rope_scale=rope.scale,
            dtype=_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype"))),
        )

    @property
    def num_parameters(self) -> int:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        matrices = hidden * (2 * queries + 2 * keys + 3 * inner)
        norms = 2 * hidden + self.qk_norm * 2 * self.head_dim
        biases = self.qkv_bias * (queries + 2 * keys) + self.out_bias * hidden
        biases += self.mlp_bias * (2 * inner + hidden)
        embeddings = self.vocab_size * hidden * (1 if self.tied else 2)
        return self.num_layers * (matrices + norms + biases) + embeddings + hidden


def _refuse_variants(fields: Fields) -> None:
    config = fields.values
    remedy = "Use the unquantised model, with --dtype q8 or q4 to shrink it"
    if config.get("quantization"):
        raise ForerunError(f"{fields.model_name} is quantised for MLX. {remedy}.")
    if scheme := config.get("quantization_config") or config.get("compression_config"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        raise ForerunError(
            f"{fields.model_name} is quantised{f' with {method!r:.40}' if method else ''}, which "
            f"the native back end cannot read. {remedy}, or try --backend torch."
        )
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.unsupported(f"the activation {activation!r:.40}")
    # These share the decoder's tensors, so with tied embeddings they would load and write nonsense.
    classes = str(config.get("architectures"))
    if (
        "Classification" in classes
        or "QuestionAnswering" in classes
        or not fields.flag("is_causal", True)
    ):
        raise ForerunError(
            f"{fields.model_name} is a classifier or an encoder, and cannot write text. Use a "
            "causal language model."
        )


def _windows(fields: Fields, model_type: str, num_layers: int) -> tuple[int, ...]:
    enabled = model_type == "mistral" or (
        model_type != "llama" and fields.flag("use_sliding_window")
    )
    window = fields.count("sliding_window", 0, low=0) if enabled else 0
    kinds = fields.values.get("layer_types")
    if kinds is None:
        first = (
            fields.count("max_window_layers", low=0) if window and model_type != "mistral" else 0
        )
        return tuple(window if layer >= first else 0 for layer in range(num_layers))
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise fields.invalid("layer_types", f"a list of {num_layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise fields.unsupported(f"the layer type {kind!r:.40}")
        if kind == "sliding_attention" and not window:
            raise fields.invalid("layer_types", "all full_attention when no window is in use")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
