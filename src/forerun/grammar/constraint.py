"""Replies that must fit a grammar: which tokens may come next, as llguidance works it out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from time import thread_time
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Masks are computed on the engine's thread, so every request waits for them. llguidance limits the
# work for one mask; these limit the CPU time for all of a reply's.
MASK_ALLOWANCE_S = 2.0
MASK_ALLOWANCE_PER_TOKEN_S = 0.025
SURE = 1.0

Allowed = NDArray[np.bool_] | Literal[True] | None  # a mask; any token; or none


class ConstraintState(Protocol):
    """One reply's place in what constrains it."""

    @property
    def binds(self) -> bool:
        """Whether a grammar holds the next token."""

    def push(self, token: int) -> None:
        """Advance by a token that `allowed` admitted."""

    def allowed(self, path: Sequence[int]) -> Allowed:
        """The tokens that may follow the pushed ones and then `path`. It changes nothing."""

    def foresee(self) -> list[tuple[int, float]]:
        """The tokens that must or will probably come next, each with its chance."""


class Constraint(Protocol):
    def start(self) -> ConstraintState: ...


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled grammar. Any number of replies may start from it."""

    matcher: LLMatcher  # never advanced, only copied
    vocab_size: int
    eos_ids: tuple[int, ...]
    unenforced: tuple[str, ...] = ()  # what the schema asks for and the grammar does not
    field: str = "response_format"  # the option that it comes from

    def start(self) -> GrammarState:
        return GrammarState(self)


class GrammarState:
    """One reply's place in a grammar."""

    binds = True

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._tokens: list[int] = []
        self._mask_s = 0.0  # without guesses, so that a drafter cannot make a reply fail

    def push(self, token: int) -> None:
        if token in self._grammar.eos_ids:
            return
        if not self._matcher.consume_token(token):
            raise self._stuck()
        self._tokens.append(token)

    def try_push(self, tokens: Sequence[int]) -> bool:
        """If the grammar does not take them all, the state is of no further use."""
        self._tokens += tokens
        return self._matcher.try_consume_tokens(list(tokens)) == len(tokens)

    def foresee(self) -> list[tuple[int, float]]:
        if self._matcher.is_stopped():
            return []
        return [(token, SURE) for token in self._matcher.compute_ff_tokens()]

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_] | None:
        """None if `path` breaks the grammar or ends the reply."""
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
            raise self._stuck()
        self._mask_s += thread_time() - started
        if self._mask_s > MASK_ALLOWANCE_S + MASK_ALLOWANCE_PER_TOKEN_S * len(self._tokens):
            raise refusal(
                f"takes over {MASK_ALLOWANCE_PER_TOKEN_S * 1000:.0f} ms a token to enforce; "
                "simplify the schema",
                self._grammar.field,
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

    def _stuck(self) -> RequestError:
        cause = summary(self._matcher.get_error()) or "no token fits"
        problem = f"left the reply with no way to go on ({cause}); simplify the schema"
        return refusal(problem, self._grammar.field)


def summary(message: str) -> str:
    first, *rest = message.strip().split("\n")
    # A fault in a pattern is shown under the pattern, and named last.
    return f"{first[:200]} {rest[-1][:100]}" if rest and first.endswith(":") else first[:200]


def refusal(problem: str, field: str = "response_format") -> RequestError:
    return RequestError(f"{field} {problem}", field)
