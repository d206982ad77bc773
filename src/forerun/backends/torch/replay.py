"""The last resort, for a model with no cache that we can use: read the whole text in each pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.backends.interface import Taps
from forerun.backends.torch.network import Network, Scores
from forerun.backends.torch.runner import Runner, Span, join


@dataclass
class Tokens:
    ids: list[int]

    def move(self, slots: Sequence[int], start: int) -> None:
        self.ids[start:] = [self.ids[slot] for slot in slots]

    def copy(self, length: int) -> "Tokens":
        return Tokens(self.ids[:length])

    def bytes_per_token(self) -> int:
        return 8


class ReplayRunner(Runner[Tokens]):
    caveat = "has no cache that Forerun can use, so each pass reads the whole text, which is slow"

    def new_memory(self) -> Tokens:
        return Tokens([])

    def run(self, network: Network, spans: Sequence[Span[Tokens]], taps: Taps) -> Scores:
        parts = []
        for span in spans:
            past = span.cache.num_slots
            span.memory = Tokens([*span.memory.ids[:past], *span.segment.tokens])
            rows = [past + row for row in span.segment.logit_rows]
            new = range(past, past + span.size)
            scores, _ = network([span.memory.ids], rows, use_cache=False, taps=taps, new_rows=new)
            parts.append(scores)
        return join(parts)
