"""Replies that must be JSON: which tokens may come next, as llguidance works it out."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from tokenizers import Tokenizer

MAX_SCHEMA_CHARS = 100_000
# llguidance follows $ref by recursion, and about a thousand levels overflow the process's stack.
MAX_REFERENCE_DEPTH = 500
# Room to indent, but not for a model that likes blank lines to write them until the limit.
_WHITESPACE = r"[ \t]|\n[ \t]{0,32}"


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled response format. Any number of replies may start from it."""

    matcher: LLMatcher  # never advanced, only copied
    vocab_size: int
    eos_ids: tuple[int, ...]

    def start(self) -> GrammarState:
        return GrammarState(self)


class GrammarState:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._tokens: list[int] = []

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
            if (mask := self._mask()) is None:
                raise _stuck(self._matcher)
            return mask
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

    def _mask(self) -> NDArray[np.bool_] | None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            return None
        mask = np.unpackbits(bits, count=self._grammar.vocab_size, bitorder="little").view(np.bool_)
        # An EOS id that also spells text would otherwise end the reply inside a string.
        mask[list(self._grammar.eos_ids)] = self._matcher.is_accepting()
        return mask if mask.any() else None


def compile_format(
    response_format: Mapping[str, Any],
    tokenizer: Tokenizer,
    vocab_size: int,
    eos_ids: Collection[int],
) -> Grammar | None:
    """Compile OpenAI's `response_format`. Plain text needs no grammar."""
    schema = _schema_text(response_format)
    if schema is None:
        return None
    ends = tuple(sorted(token for token in eos_ids if token < vocab_size))
    if not ends:
        raise _refusal(
            "needs an end-of-sequence token to end the JSON, and this model has none; "
            "set eos_token_id in its generation_config.json"
        )

    from llguidance import LLMatcher, LLParserLimits

    vocabulary = _vocabulary(tokenizer, vocab_size, ends)
    try:
        source = LLMatcher.grammar_from_json_schema(
            schema, overrides={"whitespace_pattern": _WHITESPACE}
        )
    except ValueError as error:
        raise _refusal(f"has a schema that cannot be read: {_summary(str(error))}") from None
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise _refusal(f"has a schema that cannot be enforced: {_summary(matcher.get_error())}")
    grammar = Grammar(matcher, vocab_size, ends)
    grammar.start().allowed(())  # a grammar with no first token fails here, not in the engine
    return grammar


def _schema_text(response_format: object) -> str | None:
    kinds = ("text", "json_object", "json_schema")
    if not isinstance(response_format, Mapping) or response_format.get("type") not in kinds:
        raise _refusal("must be an object whose type is 'text', 'json_object' or 'json_schema'")
    kind = response_format["type"]
    if kind == "text":
        return None
    if kind == "json_object":
        # Clients of llama.cpp's servers put a schema here, and ignoring it would change the reply.
        schema = response_format.get("schema")
        schema = {"type": "object"} if schema is None else schema
    else:
        wrapper = response_format.get("json_schema")
        schema = wrapper.get("schema") if isinstance(wrapper, Mapping) else None
    if not isinstance(schema, Mapping):
        raise _refusal("needs its schema as an object, in json_schema.schema")
    try:
        text = json.dumps(dict(schema), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(f"has a schema that is not JSON: {_summary(str(error))}") from None
    if len(text) > MAX_SCHEMA_CHARS:
        raise _refusal(f"has a schema of {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}")
    if (depth := _reference_depth(schema)) > MAX_REFERENCE_DEPTH:
        raise _refusal(
            f"has a schema whose $ref links could nest {depth} deep; the limit is "
            f"{MAX_REFERENCE_DEPTH}, so use fewer definitions"
        )
    return text


def _reference_depth(schema: Mapping[str, Any]) -> int:
    """A bound on how deep references lead: a chain of them enters each target at most once."""
    deepest: dict[tuple[int, str], int] = {}
    stack: list[tuple[object, int, int]] = [(schema, 1, 0)]
    while stack:
        node, depth, scope = stack.pop()
        if isinstance(node, Mapping):
            if isinstance(node.get("$id", node.get("id")), str):  # links below resolve against it
                scope = id(node)
            if isinstance(link := node.get("$ref"), str):
                deepest[scope, link] = max(depth, deepest.get((scope, link), 0))
            stack.extend((child, depth + 1, scope) for child in node.values())
        elif isinstance(node, list | tuple):
            stack.extend((child, depth, scope) for child in node)
    return sum(deepest.values())


@lru_cache(maxsize=2)  # indexing a vocabulary takes far longer than compiling a schema
def _vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_ids: tuple[int, ...]) -> LLTokenizer:
    from llguidance import LLTokenizer

    size = max(vocab_size, max(tokenizer.get_vocab().values()) + 1)
    try:
        return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=list(eos_ids))
    except ValueError as error:
        raise _refusal(
            f"needs a byte-level or byte-fallback tokenizer: {_summary(str(error))}"
        ) from None


def _stuck(matcher: LLMatcher) -> RequestError:
    cause = _summary(matcher.get_error()) or "no token fits"
    return _refusal(f"left the reply with no way to go on ({cause}); simplify the schema")


def _summary(message: str) -> str:
    return message.strip().partition("\n")[0][:200]


def _refusal(problem: str) -> RequestError:
    return RequestError(f"response_format {problem}", "response_format")
