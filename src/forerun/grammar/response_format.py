"""From OpenAI's `response_format` to a grammar, and the limits on any schema."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from forerun.grammar import patterns, trial
from forerun.grammar.compiler import Compiler
from forerun.grammar.constraint import Grammar, refusal, summary
from forerun.grammar.schema import Restater, Schema, linked, objects

MAX_SCHEMA_CHARS = 100_000
# llguidance follows $ref by recursion, and about a thousand levels overflow the process's stack.
MAX_REFERENCE_DEPTH = 500
# A mask can cost the square of a pattern's repeats, at a place in the reply that no trial reaches.
MAX_REPEATS = 2000
_WRAPPER_KEYS = frozenset(("name", "description", "schema", "strict"))  # of OpenAI's json_schema
# Room to indent, but not for a model that likes blank lines to write them until the limit.
WHITESPACE = r"[ \t]|\n[ \t]{0,32}"


class HasSchema(Protocol):
    """A pydantic model. Importing pydantic to say so would delay the first token."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


class ReplySchema(NamedTuple):
    schema: Schema
    is_enforced: bool  # whether the grammar holds a reply to all of it

    def check(self, content: str, was_stopped: bool, check_cancelled: Callable[[], None]) -> None:
        """For a reply that has ended by itself, or that a stop string has cut."""
        if problem := trial.misfit(self.schema, content, check_cancelled):
            remedy = "Change stop" if was_stopped else "Ask for that in the prompt, or try again"
            raise refusal(f"has a schema that the reply does not fit: {problem}. {remedy}.")


def in_openai_form(given: Mapping[str, Any] | type[HasSchema] | None) -> Mapping[str, Any] | None:
    if not isinstance(given, type):
        return given
    if not hasattr(given, "model_json_schema"):
        raise refusal(f"takes a subclass of pydantic's BaseModel, which {given.__name__} is not")
    try:
        return with_schema(given.model_json_schema())
    except Exception as error:  # the class's own hooks may raise anything
        raise refusal(f"is a class that has no JSON schema: {summary(str(error))}") from error


def with_schema(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """The format for a schema, which may already stand in some of OpenAI's wrapping."""
    if document.get("type") == "json_schema":
        return document
    is_wrapped = "schema" in document and document.keys() <= _WRAPPER_KEYS
    return {"type": "json_schema", "json_schema": document if is_wrapped else {"schema": document}}


def compile_schema(compiler: Compiler, schema: Schema) -> Grammar:
    """For a reply that is JSON from its first token on, with properties in the schema's order."""
    from llguidance import LLMatcher

    restated = restate(schema, "response_format")
    try:
        source = LLMatcher.grammar_from_json_schema(
            json.dumps(restated.schema), overrides={"whitespace_pattern": WHITESPACE}
        )
    except ValueError as error:
        raise refusal(f"has a schema that cannot be read: {summary(str(error))}") from None
    trusted = schema == {"type": "object"}
    return compiler.compile(source, "response_format", restated.unenforced, trusted=trusted)


def restate(schema: Schema, field: str) -> Restater:
    try:
        return Restater(schema)
    except (ValueError, RecursionError) as error:
        raise refusal(f"has a schema that cannot be read: {summary(str(error))}", field) from None


def read_format(given: Any, warnings: list[str]) -> Schema | None:
    """The schema of a `response_format`; None for plain text."""
    if (response_format := in_openai_form(given)) is None:
        return None
    kinds = ("text", "json_object", "json_schema")
    if not isinstance(response_format, Mapping) or response_format.get("type") not in kinds:
        raise refusal("must be an object whose type is 'text', 'json_object' or 'json_schema'")
    kind = response_format["type"]
    read = "type", {"json_schema": "json_schema", "json_object": "schema"}.get(kind)
    unread = [k for k, value in response_format.items() if value is not None and k not in read]
    for key in ("schema", "json_schema"):
        if key in unread and kind != "json_schema":
            raise refusal(
                f"of the type {kind} would not enforce its {key}; use the type json_schema"
            )
    if unread:
        names = ", ".join(f"{key!a:.40}" for key in unread[:8])
        warnings.append(f"A response_format of this type does not read {names}.")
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
    return checked_schema(holder["schema"], "response_format")


def checked_schema(given: Mapping[str, Any], field: str) -> Schema:
    """A copy made of JSON's own types, if it is within the limits. A union's tag is required."""
    try:
        text = json.dumps(dict(given), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise refusal(f"has a schema that is not JSON: {summary(str(error))}", field) from None
    schema: Schema = json.loads(text)
    if len(text) > MAX_SCHEMA_CHARS:
        problem = f"has a schema of {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}"
    elif (depth := _reference_depth(schema)) > MAX_REFERENCE_DEPTH:
        problem = (
            f"has a schema whose $ref links could nest {depth} deep; the limit is "
            f"{MAX_REFERENCE_DEPTH}, so use fewer definitions"
        )
    elif (repeats := max(map(patterns.count_repeats, _patterns(schema)), default=0)) > MAX_REPEATS:
        problem = f"has a pattern with {repeats} repeats (?, * or {{}}); the limit is {MAX_REPEATS}"
    else:
        _require_discriminators(schema)
        return schema
    raise refusal(problem, field)


def _require_discriminators(schema: Schema) -> None:
    """pydantic leaves a union's tag optional if it has a default, yet reads no value without it."""
    for node in objects(schema):
        hint = node.get("discriminator")
        name = hint.get("propertyName") if isinstance(hint, dict) else None
        waiting = [node] if isinstance(name, str) else []  # a branch may be a union itself
        while waiting:
            listed = waiting.pop().get("oneOf")
            branches = (
                [b for b in listed if isinstance(b, dict)] if isinstance(listed, list) else []
            )
            waiting += branches
            for branch in (linked(schema, each.get("$ref")) or each for each in branches):
                if isinstance(branch, dict) and isinstance(tags := branch.get("properties"), dict):
                    required = branch.get("required", [])
                    if name in tags and isinstance(required, list) and name not in required:
                        branch["required"] = [*required, name]


def _patterns(schema: Schema) -> Iterator[str]:
    for node in objects(schema):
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
