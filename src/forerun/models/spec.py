"""What a model computes and which tensors it uses, in terms that name no family.

A layer takes the residual stream x through two sublayers, first attention and then the MLP:

    x += residual_multiplier * post_norm(sublayer(pre_norm(x)))

Tensors go by their names in a text-only transformers checkpoint, less ".weight" or ".bias", until
`gguf/tensors.py` changes those to a GGUF file's.
"""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Linear:
    name: str
    outputs: int
    inputs: int
    bias: bool = False
    # Where several projections are stored as one tensor: this one's first row, and all the rows.
    within: tuple[int, int] | None = None
    # If not 0, the size of heads whose rows are stored with their two halves taking turns.
    interleaved: int = 0

    @property
    def num_parameters(self) -> int:
        return self.outputs * (self.inputs + self.bias)


@dataclass(frozen=True)
class Norm:
    """x / rms(x) * (offset + weight)."""

    name: str
    size: int
    eps: float
    offset: float = 0.0

    @property
    def num_parameters(self) -> int:
        return self.size


@dataclass(frozen=True)
class Rope:
    """Turns dimension i of a head with dimension i + pairs. Any past 2 * pairs are not turned."""

    frequencies: tuple[float, ...]  # (pairs,), in radians a position
    scale: float = 1.0  # multiplies both cos and sin
    # Queries are multiplied by 1 + query_growth * ln(1 + floor(position / growth_period)).
    query_growth: float = 0.0
    growth_period: int = 1


NO_ROPE = Rope(())


@dataclass(frozen=True, kw_only=True)
class Attention:
    pre_norm: Norm
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear
    head_dim: int
    scale: float  # of the scores
    rope: Rope
    window: int = 0  # the positions that a token sees, its own included; 0 is all
    softcap: float = 0.0  # a score s becomes softcap * tanh(s / softcap); 0 is none
    q_norm: Norm | None = None  # of each head, before RoPE
    k_norm: Norm | None = None
    post_norm: Norm | None = None

    @property
    def num_heads(self) -> int:
        return self.q_proj.outputs // self.head_dim

    @property
    def num_kv_heads(self) -> int:
        return self.k_proj.outputs // self.head_dim


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """down_proj(activation(gate_proj(x)) * up_proj(x))."""

    pre_norm: Norm
    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear
    activation: Activation
    post_norm: Norm | None = None


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: Mlp
    residual_multiplier: float = 1.0

    @property
    def linears(self) -> list[Linear]:
        return [part for part in self._parts() if isinstance(part, Linear)]

    @property
    def num_parameters(self) -> int:
        return sum(part.num_parameters for part in self._parts() if isinstance(part, Linear | Norm))

    def _parts(self) -> tuple[object, ...]:
        return (*vars(self.attention).values(), *vars(self.mlp).values())


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    embed_tokens: Linear  # (vocab_size, hidden_size), looked up by row
    layers: tuple[Layer, ...]
    norm: Norm
    lm_head: Linear
    tied: bool  # whether one stored matrix may serve as both embed_tokens and lm_head
    context: int  # by default
    max_context: int  # on request
    dtype: str | None  # "f32", "bf16" or "f16", if the config names one of them
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    logit_softcap: float = 0.0  # as in `Attention`, after the multiplier

    @property
    def vocab_size(self) -> int:
        return self.lm_head.outputs

    @property
    def hidden_size(self) -> int:
        return self.lm_head.inputs

    @property
    def table_parameters(self) -> int:
        return self.lm_head.num_parameters * (1 if self.tied else 2)

    @property
    def num_parameters(self) -> int:
        layers = sum(layer.num_parameters for layer in self.layers)
        return layers + self.norm.num_parameters + self.table_parameters
