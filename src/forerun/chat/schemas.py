"""A tool's schema in the forms that grammars and chat templates need."""

from typing import Any

from forerun.chat.notations.shapes import Shapes
from forerun.sampling.schema import Schema

_MAX_SHOWN = 500  # values in one tool, since links can multiply them
_KEPT = ("description", "enum", "required")


def with_nulls(value: Any) -> Any:
    """OpenAPI's `nullable` becomes a type."""
    if isinstance(value, list):
        return list(map(with_nulls, value))
    if not isinstance(value, dict):
        return value
    if value.get("nullable") is True and isinstance(value.get("type"), str):
        value = value | {"type": [value["type"], "null"]}
    return {key: with_nulls(item) for key, item in value.items()}


def simplified(root: Schema) -> Schema:
    """For a template that reads only plain types: no links, unions or defaults."""
    shapes, left = Shapes(root), _MAX_SHOWN

    def shown(schema: Any, above: tuple[Any, ...]) -> Schema:
        nonlocal left
        left -= 1
        branches = (each for each in shapes.branches(schema) if each.get("type") != "null")
        branch = next(branches, {})
        given = branch.get("type", "object" if "properties" in branch else "string")
        kinds = (kind for kind in (given if isinstance(given, list) else [given]) if kind != "null")
        plain = {"type": next(kinds, "string"), **{k: branch[k] for k in _KEPT if k in branch}}
        if "const" in branch:
            plain["enum"] = [branch["const"]]
        if left > 0 and schema not in above:
            above = (*above, schema)
            if isinstance(listed := branch.get("properties"), dict):
                plain["properties"] = {name: shown(each, above) for name, each in listed.items()}
            if isinstance(branch.get("items"), dict):
                plain["items"] = shown(branch["items"], above)
        return plain

    return shown(root, ())
