"""Replies that must be JSON: which tokens may come next, as llguidance works it out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from time import thread_time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Masks are computed on the engine's thread, so every request waits for them. llguidance limits the
# work for one mask; these limit the CPU time for all of a reply's.
MASK_ALLOWANCE_S = 2.0
MASK_ALLOWANCE_PER_TOKEN_S = 0.025


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled response format. Any number of replies may start from it."""

    matcher: LLMatcher  # never advanced, only copied
    vocab_size: int
    eos_ids: tuple[int, ...]
    unenforced: tuple[str, ...] = ()  # what the schema asks for and the grammar does not

    def start(self) -> GrammarState:
        return GrammarState(self)


class GrammarState:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._tokens: list[int] = []
        self._mask_s = 0.0  # without guesses, so that a drafter cannot make a reply fail

    def push(self, token: int) -> None:
        """Advance by a token that `allowed` admitted."""
        if token in self._grammar.eos_ids:
            return
        if not self._matcher.consume_token(token):
            raise _stuck(self._matcher)
        self._tokens.append(token)

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_] | None:
        """The tokens that may follow the pushed ones and then `path`, as a mask.

        None if `path` breaks the grammar or ends the reply. The state is left as it was.
        """
        if not path:
            return self._next_mask()
        grammar, tokens = self._grammar, [int(token) for token in path]
        if any(token in grammar.eos_ids or not 0 <= token < grammar.vocab_size for token in tokens):
            return None
        taken = self._matcher.try_consume_tokens(tokens)
        mask = self._mask() if taken == len(tokens) else None
        if self._matcher.is_error() or not self._matcher.rollback(taken):
            # A matcher never leaves its error state, and a mere guess must not fail the reply.
            self._matcher = grammar.matcher.deep_copy()
            self._matcher.consume_tokens(self._tokens)
        return mask

    def _next_mask(self) -> NDArray[np.bool_]:
        started = thread_time()
        if (mask := self._mask()) is None:
            raise _stuck(self._matcher)
        self._mask_s += thread_time() - started
        if self._mask_s > MASK_ALLOWANCE_S + MASK_ALLOWANCE_PER_TOKEN_S * len(self._tokens):
            raise refusal(
                f"takes over {MASK_ALLOWANCE_PER_TOKEN_S * 1000:.0f} ms a token to enforce; "
                "simplify the schema"
            )
        return mask

    def _mask(self) -> NDArray[np.bool_] | None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            return None
        mask = np.unpackbits(bits, count=self._grammar.vocab_size, bitorder="little").view(np.bool_)
        # An EOS id that also spells text would otherwise end the reply inside a string.
        mask[list(self._grammar.eos_ids)] = self._matcher.is_accepting()
        return mask if mask.any() else None


def _stuck(matcher: LLMatcher) -> RequestError:
    cause = summary(matcher.get_error()) or "no token fits"
    return refusal(f"left the reply with no way to go on ({cause}); simplify the schema")


def summary(message: str) -> str:
    first, *rest = message.strip().split("\n")
    # A fault in a pattern is shown under the pattern, and named last.
    return f"{first[:200]} {rest[-1][:100]}" if rest and first.endswith(":") else first[:200]


def refusal(problem: str) -> RequestError:
    return RequestError(f"response_format {problem}", "response_format")
