"""A cheaper form of the target, drafting on the target's own KV cache.

There it has no prompt to read, and it guesses better. It only ever adds pending tokens to that
cache, and drops them before the target's pass.
"""

from dataclasses import replace

from forerun.backends.interface import Model
from forerun.drafters.excerpt import Excerpt
from forerun.drafters.interface import Context
from forerun.drafters.model import ModelDrafter, ModelState


class _BorrowingState(ModelState):
    @property
    def unread(self) -> int:
        return 0

    def prefill(self, length: int) -> None:
        pass

    def end_draft(self) -> None:
        if self.pending:
            self.cache.commit([])
            self.pending = {}

    def close(self) -> None:
        return None


class SelfDrafter(ModelDrafter):
    def __init__(self, name: str, model: Model, *, shares_weights: bool) -> None:
        super().__init__(name, model, model.info.vocab_size, shares_weights=shares_weights)
        self.footprint = replace(self.footprint, cache_bytes_per_token=0, cache_bounds=None)

    def open(self, context: Context, earlier: ModelState | None = None) -> ModelState:
        assert context.target_cache is not None
        return _BorrowingState(context, self.model, context.target_cache, Excerpt())

    def describe(self) -> str:
        return f"{self.name} ({self.model.info.dtype})"
