"""Arguments as a JSON object."""

import json
from typing import Any

from forerun.chat.notations import shapes
from forerun.grammar.lark import MAX_MEMBERS, Lark, literal
from forerun.grammar.schema import Schema
from forerun.tokenizer.specials import Marks

_DECODER = json.JSONDecoder()
_OTHER_KEYS = ("patternProperties", "propertyNames", "allOf", "anyOf", "oneOf", "$ref")
_JOINT_KEYS = (
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    *("if", "not"),
)


class _Json:
    texts = ()

    def read(self, text: str, at: int, schema: Schema, marks: Marks) -> tuple[Any, int]:
        return _DECODER.raw_decode(text, at)

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, lark: Lark, schema: Schema) -> str:
        """A function takes only the parameters that it lists, unless its schema says otherwise."""
        properties, required = schema.get("properties"), schema.get("required", [])
        closed = (
            isinstance(properties, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in properties for name in required)
            and schema.keys().isdisjoint(_OTHER_KEYS)
        )
        schema = {"type": "object", "additionalProperties": not closed, **schema}
        is_plain = schema["additionalProperties"] is False and schema.keys().isdisjoint(_JOINT_KEYS)
        if closed and is_plain and len(schema["properties"]) <= MAX_MEMBERS and not lark.usual:
            return _in_any_order(lark, schema)
        return lark.json(schema)


def _in_any_order(lark: Lark, schema: Schema) -> str:
    """llguidance keeps to the schema's order, so a model that skipped one could not come back."""
    root, gap = shapes.Shapes(schema), lark.gap()

    def member(key: str | None, value: Any) -> str:
        name = literal(json.dumps(key, ensure_ascii=False))
        own = root.with_definitions(value if isinstance(value, dict) else {})
        return lark.rule(f'{name} {gap} ":" {gap} {lark.json(own)} {gap}')

    members = shapes.members(lark, schema, member, f'"," {gap}', top=True)
    return f'"{{" {gap} {members} "}}"'


JSON = _Json()
