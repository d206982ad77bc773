"""Chains under the model's own attention and masks, for models whose attention cannot be swapped.

Spans that share a call are the rows of a batch: [padding, past, new tokens, padding]. Each sequence
stays contiguous, which is all that ALiBi and local attention need.
"""

from collections.abc import Iterator, Sequence
from itertools import count

import torch

from forerun.backends.interface import Taps
from forerun.backends.torch.network import Network, Scores
from forerun.backends.torch.runner import PassCache, Runner, Span, join, logit_rows

_MAX_PADDED = 16  # a longer span, such as a prompt chunk, would pad the others to its size
_ALIBI = ("bloom", "mpt")  # these need distances only, and take no position ids


class PaddedRunner(Runner):
    def __init__(self, network: Network, *, batches: bool) -> None:
        """Without `batches`, each span has its own call and the model counts positions itself."""
        if batches and not network.takes_positions and network.config.model_type not in _ALIBI:
            raise TypeError("padding would shift the model's positions")
        self._batches = batches

    def run(self, network: Network, spans: Sequence[Span], taps: Taps) -> Scores:
        return join([self._run_group(network, group, taps) for group in self._groups(spans)])

    def _groups(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        group = [spans[0]]
        for span in spans[1:]:
            if self._batches and max(span.size, group[0].size) <= _MAX_PADDED:
                group.append(span)
            else:
                yield group
                group = [span]
        yield group

    def _run_group(self, network: Network, spans: Sequence[Span], taps: Taps) -> Scores:
        cache = _PaddedCache(spans)
        if len(spans) > 1 and cache.width > network.context:  # some masks stop at the context
            return join([self._run_group(network, [span], taps) for span in spans])
        starts = network.integers([cache.past - span.cache.num_slots for span in spans])
        ends = network.integers([cache.past + span.size for span in spans])
        columns = torch.arange(cache.width, device=network.device)
        return network(
            [_padded(span.segment.tokens, cache.new) for span in spans],
            logit_rows(spans, count(0, cache.new)),
            cache=cache,
            positions=[_padded(s.positions, cache.new) for s in spans] if self._batches else None,
            padding=((starts[:, None] <= columns) & (columns < ends[:, None])).long(),
            taps=taps,
            new_rows=[i * cache.new + row for i, s in enumerate(spans) for row in range(s.size)],
        )[0]


def _padded(values: Sequence[int], length: int) -> list[int]:
    return [*values, *[values[-1]] * (length - len(values))]


class _PaddedCache(PassCache):
    def __init__(self, spans: Sequence[Span]) -> None:
        super().__init__(spans)
        self._updated: set[int] = set()
        self.past = max(span.cache.num_slots for span in spans)
        self.new = max(span.size for span in spans)
        self.width = self.past + self.new

    def append(self, name: tuple[int, int], states: torch.Tensor) -> torch.Tensor:
        self._updated.add(name[0])
        views = [
            span.cache.write(name, states[row : row + 1, :, : span.size])
            for row, span in enumerate(self.spans)
        ]
        if len(views) == 1:
            return views[0]
        _, heads, _, head_dim = views[0].shape
        stacked = views[0].new_zeros((len(views), heads, self.width, head_dim))
        for row, (span, view) in enumerate(zip(self.spans, views, strict=True)):
            stacked[row, :, self.past - span.cache.num_slots : self.past + span.size] = view[0]
        return stacked

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.width if layer_idx in self._updated else self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.width, 0
