"""What a drafter that reads the target's hidden states computes, in `ModelSpec`'s own parts."""

from dataclasses import dataclass
from typing import NamedTuple

from forerun.models.spec import FINAL, Attention, Layer, Linear, Norm, parts_of


class TargetShape(NamedTuple):
    """The target that a drafter was made for, as far as its config says."""

    hidden_size: int
    vocab_size: int
    num_layers: int | None = None
    name: str | None = None


@dataclass(frozen=True)
class Fusion:
    """Makes one state of a token's taps: proj(tap_norms(norm(the taps side by side)))."""

    proj: Linear
    norm: Norm | None = None
    tap_norms: tuple[Norm, ...] = ()  # one for each tap, or none


@dataclass(frozen=True)
class Clusters:
    """Only the tokens in the `top_k` clusters of highest score get logits."""

    centroids: Linear
    ordering: str  # the tensor that lists each cluster's tokens in turn
    top_k: int


@dataclass(frozen=True, kw_only=True)
class DraftSpec:
    kind: str  # its name in statistics
    made_for: TargetShape
    taps: tuple[int, ...] = (FINAL,)  # as in `backends.interface.Taps`
    fusion: Fusion | None = None
    layers: tuple[Layer, ...]  # all with attention
    norm: Norm
    # The target's tables stand in for these two if they are None, or not stored.
    embed_tokens: Linear | None = None
    lm_head: Linear | None = None
    offsets: str | None = None  # the tensor by which row i of lm_head is the token i + offsets[i]
    clusters: Clusters | None = None
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    logit_softcap: float = 0.0
    spare: tuple[str, ...] = ()  # as in `ModelSpec`

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def linears(self) -> list[Linear]:
        """Those of the layers."""
        return [part for part in parts_of(self.layers) if isinstance(part, Linear)]


@dataclass(frozen=True, kw_only=True)
class StepSpec(DraftSpec):
    """A row joins a token with the state before it, and guesses the next token and state.

        joined = [embedding_norm(embedding), state_norm(state)]

    With `input_proj`, the layers start from input_proj(joined). Without, they start from the state,
    and the first one's attention reads `joined`.
    """

    embedding_norm: Norm | None = None
    state_norm: Norm | None = None
    input_proj: Linear | None = None
    starts_normed: bool = False  # from state_norm(state)
    feeds_normed: bool = True  # whether the next state is taken after `norm`
    output_proj: Linear | None = None  # and then goes through this

    @property
    def borrows_cache(self) -> bool:
        """Whether it has none, and each attention `shares` that of a layer of the target."""
        return self.attentions[0].shares is not None


@dataclass(frozen=True)
class Markov:
    """Adds proj(table[the token before]) to a slot's logits."""

    table: Linear
    proj: Linear


@dataclass(frozen=True, kw_only=True)
class BlockSpec(DraftSpec):
    """One pass over [newest token, mask, mask, ...] guesses a token in each slot.

    Each layer's cache holds its keys and values of context_norm(the fused taps).
    """

    context_norm: Norm
    mask_token: int
    block_size: int
    first_slot: int  # the slot that guesses the next token: 0, or 1 if each guesses its own
    causal: tuple[bool, ...]  # for each layer, whether a slot is blind to later ones
    markov: Markov | None = None
    # sigmoid(confidence([the slot's state, and perhaps the Markov row])) is its acceptance rate.
    confidence: Linear  # used if it is stored
