"""Arguments as a JSON object."""

import json
from typing import Any

from forerun.chat.lark import Lark
from forerun.chat.marks import Marks
from forerun.sampling.schema import Schema

_DECODER = json.JSONDecoder()
_OTHER_KEYS = ("patternProperties", "propertyNames", "allOf", "anyOf", "oneOf", "$ref")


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
        return lark.json({"type": "object", "additionalProperties": not closed, **schema})


JSON = _Json()
