"""Trees and batches in one pass, for models that let transformers swap their attention.

All spans are laid end to end as one sequence, without padding. Only attention has to tell them
apart, so it is ours: it runs once a span, over views of that span's own cache.

The model is handed stand-ins for its masks and for its past keys and values. They are not tensors,
so a model that does anything with them but pass them to attention (ALiBi, latent attention, a mask
of its own making) raises at load and gets another runner, instead of scoring a tree wrongly.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from forerun.backends.interface import Taps
from forerun.backends.torch.network import Network, Scores
from forerun.backends.torch.runner import PassCache, Runner, Span, logit_rows

_ATTENTION = "forerun"


class PackedRunner(Runner):
    trees = True

    def __init__(self, network: Network) -> None:
        """Switches the network to our attention for good."""
        if not network.takes_positions:
            raise TypeError("the model takes no position ids")
        AttentionInterface.register(_ATTENTION, _attend)
        AttentionMaskInterface.register(_ATTENTION, _make_rule)
        # Soft caps, attention sinks and the like are only in a model's own eager attention.
        self._eager = network.config._attn_implementation == "eager" or not getattr(
            network.module, "_supports_sdpa", False
        )
        network.config._attn_implementation = _ATTENTION

    def run(self, network: Network, spans: Sequence[Span], taps: Taps) -> Scores:
        tokens = [token for span in spans for token in span.segment.tokens]
        positions = [position for span in spans for position in span.positions]
        rows = logit_rows(spans, accumulate((span.size for span in spans), initial=0))
        cache = _PackedCache(spans, self._eager)
        return network([tokens], rows, cache=cache, positions=[positions], taps=taps)[0]


@dataclass
class _Past:
    """Stands in for one layer's keys or values: a (1, heads, slots, head_dim) view a span."""

    cache: "_PackedCache"
    views: list[torch.Tensor]

    def to(self, device: torch.device) -> "_Past":
        """For layers that share another's keys and values."""
        return _Past(self.cache, [view.to(device) for view in self.views])


class _PackedCache(PassCache):
    def __init__(self, spans: Sequence[Span], eager: bool) -> None:
        super().__init__(spans)
        self.sizes = [span.size for span in spans]
        self.eager = eager

    def append(self, name: tuple[int, int], states: torch.Tensor) -> _Past:
        parts = zip(self.spans, torch.split(states, self.sizes, 2), strict=True)
        return _Past(self, [span.cache.write(name, part) for span, part in parts])

    # These two reach only `_make_rule`, which goes by positions instead.
    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def get_seq_length(self, layer_idx: int = 0) -> NoReturn:
        raise TypeError("the model takes positions from the length of its cache")


@dataclass
class _Rule:
    """Stands in for a mask: the model's own rule of which positions see which, windows and all."""

    sees: Callable[..., torch.Tensor]  # (batch, head, query position, key position) -> bool
    window: int | None  # no query sees further back than this
    masks: dict[tuple[int, torch.device], tuple[int, torch.Tensor]] = field(default_factory=dict)

    def mask(self, span: Span, query: torch.Tensor) -> tuple[int, torch.Tensor]:
        """The first slot in view, and an additive (1, 1, tokens, slots from there) mask."""
        name = (id(span), query.device)  # the layers of one kind share a rule
        if name not in self.masks:
            self.masks[name] = self._build(span, query.device, query.dtype)
        return self.masks[name]

    def _build(
        self, span: Span, device: torch.device, dtype: torch.dtype
    ) -> tuple[int, torch.Tensor]:
        committed = len(span.cache)
        first = max(0, committed - self.window) if self.window else 0
        parents = [*span.cache.tree.parents, *span.segment.parents]
        lineage = np.eye(len(parents), dtype=bool)  # [i, j]: j is i or an ancestor of it
        for node, parent in enumerate(parents):
            if parent >= 0:
                lineage[node] |= lineage[parent]
        pending = committed + lineage.sum(axis=1) - 1
        positions = torch.from_numpy(np.concatenate([np.arange(first, committed), pending]))
        positions = positions.to(device)
        zero = positions.new_zeros(())
        visible = self.sees(zero, zero, positions[-span.size :, None], positions[None, :])
        visible[:, committed - first :] &= torch.from_numpy(lineage[-span.size :]).to(device)
        mask = torch.zeros(visible.shape, dtype=dtype, device=device)
        return first, mask.masked_fill_(~visible, torch.finfo(dtype).min)[None, None]


def _make_rule(
    *,
    mask_function: Callable[..., torch.Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_sizes: Any,
) -> _Rule:
    if use_vmap:
        raise TypeError("the model lays a mask of its own over the causal one")
    return _Rule(mask_function, local_size)


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: _Past,
    value: _Past,
    attention_mask: _Rule,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """(1, heads, tokens, head_dim) -> (1, tokens, heads, head_dim), as transformers asks."""
    cache = key.cache
    eager = cache.eager or any(
        options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")
    )
    outputs = []
    for span, queries, keys, values in zip(
        cache.spans, torch.split(query, cache.sizes, 2), key.views, value.views, strict=True
    ):
        first, mask = attention_mask.mask(span, queries)
        if first:
            keys, values = keys[:, :, first:], values[:, :, first:]
        if eager:
            attend = sys.modules[type(module).__module__].eager_attention_forward
            outputs.append(attend(module, queries, keys, values, mask, **options)[0])
        else:
            outputs.append(_fused_attention(queries, keys, values, mask, options.get("scaling")))
    return torch.cat(outputs, dim=1), None


def _fused_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:
    # Query heads that share a key head become extra rows, so the past is not repeated for each.
    _, heads, tokens, head_dim = queries.shape
    group = heads // keys.shape[1]
    if group > 1:
        queries = queries.reshape(1, -1, group * tokens, head_dim)
        mask = mask.repeat(1, 1, group, 1)
    output = nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    return output.reshape(1, heads, tokens, -1).transpose(1, 2)
