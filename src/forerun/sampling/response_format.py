"""From OpenAI's `response_format` to a grammar, within limits of time and memory."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError
from forerun.sampling import patterns, trial
from forerun.sampling.grammar import Grammar, refusal, summary
from forerun.sampling.schema import Restater, Schema
from forerun.sampling.vocabulary import index_vocabulary
from forerun.text.codec import Codec

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_SCHEMA_CHARS = 100_000
# llguidance follows $ref by recursion, and about a thousand levels overflow the process's stack.
MAX_REFERENCE_DEPTH = 500
# A mask can cost the square of a pattern's repeats, at a place in the reply that no trial reaches.
MAX_REPEATS = 2000
MAX_TRIALS = 4  # at once
_REMEMBERED_TRIALS = 1024
_WRAPPER_KEYS = frozenset(("name", "description", "schema", "strict"))  # of OpenAI's json_schema
# Room to indent, but not for a model that likes blank lines to write them until the limit.
_WHITESPACE = r"[ \t]|\n[ \t]{0,32}"


class FormatCompiler:
    """Compiles response formats for one model. Safe to use from several threads."""

    def __init__(self, codec: Codec, vocab_size: int) -> None:
        self._codec = codec
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._vocabularies: dict[tuple[int, ...], LLTokenizer] = {}  # by their EOS ids
        self._affordable: dict[bytes, None] = {}  # hashes of grammars that passed, oldest first
        self._trials = threading.Semaphore(MAX_TRIALS)

    def compile(
        self,
        response_format: Mapping[str, Any],
        eos_ids: Collection[int],
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> Grammar | None:
        """Plain text needs no grammar. `check_cancelled` stops the work by raising."""
        schema = _schema_of(response_format)
        if schema is None:
            return None
        ends = tuple(sorted(token for token in eos_ids if token < self._vocab_size))
        if not ends:
            raise refusal(
                "needs an end-of-sequence token to end the JSON, and this model has none; "
                "set eos_token_id in its generation_config.json"
            )

        from llguidance import LLMatcher, LLParserLimits

        try:
            _require_discriminators(schema)
            restated = Restater(schema)
            source = LLMatcher.grammar_from_json_schema(
                json.dumps(restated.schema),
                overrides={"whitespace_pattern": _WHITESPACE},
            )
        except (ValueError, RecursionError) as error:
            raise refusal(f"has a schema that cannot be read: {summary(str(error))}") from None
        if schema != {"type": "object"}:
            self._try(source, check_cancelled)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary(ends), source, log_level=0, limits=limits)
        if matcher.is_error():
            raise refusal(f"has a schema that cannot be enforced: {summary(matcher.get_error())}")
        # llguidance warns of what it skips when a schema's own x-guidance tells it to be lenient.
        skipped = map(summary, matcher.get_grammar_warnings())
        grammar = Grammar(matcher, self._vocab_size, ends, (*restated.unenforced, *skipped))
        grammar.start().allowed(())  # a grammar with no first token fails here, not in the engine
        return grammar

    @staticmethod
    def unread_keys(response_format: Mapping[str, Any]) -> list[str]:
        """The keys of a valid format that its type has no use for."""
        read = {"json_schema": "json_schema", "json_object": "schema"}.get(response_format["type"])
        given = (key for key, value in response_format.items() if value is not None)
        return [key for key in given if key not in ("type", read)]

    def _vocabulary(self, eos_ids: tuple[int, ...]) -> LLTokenizer:
        with self._lock:  # indexing a vocabulary takes far longer than compiling a schema
            if eos_ids not in self._vocabularies:
                indexed = index_vocabulary(self._codec, self._vocab_size, eos_ids)
                self._vocabularies[eos_ids] = indexed
            return self._vocabularies[eos_ids]

    def _try(self, source: str, check_cancelled: Callable[[], None]) -> None:
        if (key := sha256(source.encode()).digest()) in self._affordable:
            return
        while not self._trials.acquire(timeout=trial.POLL_S):
            check_cancelled()
        try:
            affordable = trial.compiles_within_limits(source, check_cancelled)
        except OSError as error:
            raise ForerunError(
                f"The process that checks a schema could not run ({summary(str(error))}). Raise "
                "the limits on processes and open files, or mend the installation."
            ) from error
        finally:
            self._trials.release()
        if not affordable:
            raise refusal(
                f"has a schema that does not compile in {trial.MAX_CPU_S} s and "
                f"{trial.MAX_MIB} MiB; use fewer or simpler patterns"
            )
        with self._lock:
            self._affordable[key] = None
            if len(self._affordable) > _REMEMBERED_TRIALS:
                del self._affordable[next(iter(self._affordable))]


def _schema_of(response_format: object) -> Schema | None:
    """A checked copy of the schema, made of JSON's own types."""
    kinds = ("text", "json_object", "json_schema")
    if not isinstance(response_format, Mapping) or response_format.get("type") not in kinds:
        raise refusal("must be an object whose type is 'text', 'json_object' or 'json_schema'")
    kind = response_format["type"]
    if kind == "text":
        return None
    # Clients of llama.cpp's servers put a schema beside json_object too.
    holder = response_format if kind == "json_object" else response_format.get("json_schema")
    if not isinstance(holder, Mapping) or not isinstance(holder.get("schema"), Mapping | None):
        raise refusal("needs its schema as an object, in json_schema.schema")
    if holder.get("schema") is None:
        if holder.keys() & {"properties", "$ref", "anyOf", "enum", "items"} or (
            kind == "json_schema" and (holder.keys() - _WRAPPER_KEYS or "schema" in response_format)
        ):
            raise refusal("has its schema in the wrong place; put it in json_schema.schema")
        return {"type": "object"}
    try:
        text = json.dumps(dict(holder["schema"]), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise refusal(f"has a schema that is not JSON: {summary(str(error))}") from None
    if len(text) > MAX_SCHEMA_CHARS:
        raise refusal(f"has a schema of {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}")
    schema: Schema = json.loads(text)
    if (depth := _reference_depth(schema)) > MAX_REFERENCE_DEPTH:
        raise refusal(
            f"has a schema whose $ref links could nest {depth} deep; the limit is "
            f"{MAX_REFERENCE_DEPTH}, so use fewer definitions"
        )
    if (repeats := max(map(patterns.count_repeats, _patterns(schema)), default=0)) > MAX_REPEATS:
        raise refusal(
            f"has a pattern with {repeats} repeats (?, * or {{}}); the limit is {MAX_REPEATS}"
        )
    return schema


def _objects(value: object) -> Iterator[Schema]:
    """Every object in a schema, since `$ref` can make a schema of any."""
    stack = [value]
    while stack:
        if isinstance(value := stack.pop(), dict):
            yield value
            stack.extend(value.values())
        elif isinstance(value, list):
            stack.extend(value)


def _require_discriminators(schema: Schema) -> None:
    """pydantic leaves a union's tag optional if it has a default, yet reads no value without it."""
    for node in _objects(schema):
        hint = node.get("discriminator")
        name = hint.get("propertyName") if isinstance(hint, dict) else None
        for branch in _branches(node) if isinstance(name, str) else ():
            link = str(branch.get("$ref"))
            if link.startswith("#/$defs/") and isinstance(schema.get("$defs"), dict):
                branch = schema["$defs"].get(link.removeprefix("#/$defs/"))
            if isinstance(branch, dict) and isinstance(tags := branch.get("properties"), dict):
                required = branch.get("required", [])
                if name in tags and isinstance(required, list) and name not in required:
                    branch["required"] = [*required, name]


def _branches(union: Schema) -> Iterator[Any]:
    """Those of a `oneOf`, and of any `oneOf` among them."""
    for branch in union["oneOf"] if isinstance(union.get("oneOf"), list) else ():
        if isinstance(branch, dict):
            yield branch
            yield from _branches(branch)


def _patterns(schema: Schema) -> Iterator[str]:
    for node in _objects(schema):
        found = [node.get("pattern")]
        if isinstance(by_key := node.get("patternProperties"), dict):
            found.extend(by_key)
        if isinstance(options := node.get("x-guidance"), dict):  # its separators are patterns
            found.extend(options.values())
        yield from (pattern for pattern in found if isinstance(pattern, str))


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
