"""Arguments as nested lists and objects that are spelled otherwise than in JSON."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from forerun.chat.notations import shapes
from forerun.grammar.constraint import refusal
from forerun.grammar.lark import Lark
from forerun.grammar.schema import Schema, constants
from forerun.tokenizer.specials import Marks

# Templates print these as JSON does or as Python does, so models write both.
WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
BARE_KEY = r"[\w$.-]+"
_SCALAR = re.compile(rf"{'|'.join(WORDS)}|-?\d[\d.eE+-]*")
_BRACES = ("{", "}")
_SPACE = re.compile(r"\s*")


class Nested(ABC):
    """A subclass says how strings and keys are spelled. `top` is for the arguments themselves."""

    brackets: ClassVar[tuple[str, str]]  # round the arguments
    space: ClassVar[str]  # usually after a comma

    @abstractmethod
    def read_string(self, text: str, at: int, marks: Marks) -> tuple[str, int] | None: ...

    @abstractmethod
    def write_string(self, value: str) -> str: ...

    @abstractmethod
    def string_rule(self, lark: Lark, branch: Schema) -> str: ...

    @abstractmethod
    def write_key(self, key: str, *, top: bool) -> str:
        """With all that stands between it and its value."""

    @abstractmethod
    def key_rule(self, lark: Lark, key: str | None, *, top: bool) -> str:
        """The same as a rule. None is any key."""

    def spellings(self, value: Any) -> list[str]:
        """The ways to write a constant, the usual one first."""
        if isinstance(value, bool) or value is None:
            return [word for word, meaning in WORDS.items() if meaning is value]
        return [self._write(value)]

    def read(self, text: str, at: int, schema: Schema, marks: Marks) -> tuple[Any, int]:
        reader = _Reader(self, text, at, marks)
        return reader.members(self.brackets), reader.at

    def write(self, arguments: dict[str, Any]) -> str:
        return self._write_members(arguments, top=True)

    def rule(self, lark: Lark, schema: Schema) -> str:
        return _Rules(self, lark, shapes.Shapes(schema)).arguments(schema)

    def _write(self, value: Any) -> str:
        if isinstance(value, str):
            return self.write_string(value)
        if isinstance(value, list):
            return f"[{f',{self.space}'.join(map(self._write, value))}]"
        if isinstance(value, dict):
            return self._write_members(value, top=False)
        return json.dumps(value) if type(value) in (int, float) else self.spellings(value)[0]

    def _write_members(self, values: dict[str, Any], *, top: bool) -> str:
        members = (self.write_key(key, top=top) + self._write(v) for key, v in values.items())
        opening, closing = self.brackets if top else _BRACES
        return opening + f",{self.space}".join(members) + closing


class _Reader:
    def __init__(self, notation: Nested, text: str, at: int, marks: Marks) -> None:
        self.at = at
        self._notation = notation
        self._text = text
        self._marks = marks

    def members(self, brackets: tuple[str, str]) -> dict[str, Any]:
        return dict(self._items(brackets, lambda: (self._key(), self._value())))

    def _key(self) -> str:
        key = self._string()
        key = self._match(re.compile(BARE_KEY)) if key is None else key
        if not self._skips(":") and not self._skips("="):
            raise ValueError("a key without a value")
        return key

    def _value(self) -> Any:
        if (string := self._string()) is not None:
            return string
        if self._text.startswith("[", self.at):
            return self._items(("[", "]"), self._value)
        if self._text.startswith("{", self.at):
            return self.members(_BRACES)
        word = self._match(_SCALAR)
        return WORDS[word] if word in WORDS else json.loads(word)

    def _items(self, brackets: tuple[str, str], read: Callable[[], Any]) -> list[Any]:
        if not self._skips(brackets[0]):
            raise ValueError("no opening bracket")
        items: list[Any] = []
        while not self._skips(brackets[1]):
            if items and not self._skips(","):
                raise ValueError("no comma")
            items.append(read())
        return items

    def _string(self) -> str | None:
        self._match(_SPACE)
        found = self._notation.read_string(self._text, self.at, self._marks)
        string, self.at = found or (None, self.at)
        return string

    def _skips(self, sign: str) -> bool:
        self._match(_SPACE)
        found = self._text.startswith(sign, self.at)
        self.at += found
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        if not (match := pattern.match(self._text, self.at)):
            raise ValueError("not a value")
        self.at = match.end()
        return match[0]


class _Rules:
    """From one tool's schema to rules."""

    def __init__(self, notation: Nested, lark: Lark, root: shapes.Shapes) -> None:
        self._notation = notation
        self._lark = lark
        self._root = root
        self._comma = f'"," {lark.gap(notation.space)}'
        self._rules: dict[str, str] = {}  # by schema, so that recursion ends

    def arguments(self, schema: Schema) -> str:
        return self._either([self._object(each, top=True) for each in self._root.branches(schema)])

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = name = self._lark.reserve()
            choices = [c for branch in self._root.branches(schema) for c in self._choices(branch)]
            self._lark.define(name, self._either(choices))
        return self._rules[key]

    def _choices(self, branch: Schema) -> list[str]:
        if (listed := constants(branch)) is not None:
            return self._constants(listed)
        return [choice for kind in shapes.types(branch) for choice in self._typed(kind, branch)]

    def _constants(self, values: list[Any]) -> list[str]:
        return [self._lark.text(text) for v in values for text in self._notation.spellings(v)]

    def _typed(self, kind: str, branch: Schema) -> list[str]:
        if kind in ("boolean", "null"):
            return self._constants([None] if kind == "null" else [True, False])
        if kind == "string":
            return [self._notation.string_rule(self._lark, branch)]
        if kind in ("array", "object"):
            return [self._array(branch) if kind == "array" else self._object(branch, top=False)]
        bounds = {key: branch[key] for key in shapes.NUMBER_KEYS if key in branch}
        return [self._lark.json({"type": kind, **bounds})]

    def _array(self, branch: Schema) -> str:
        lark, items = self._lark, branch.get("items", True)
        shapes.note_unenforced(lark, branch)
        if isinstance(fixed := branch.get("prefixItems", items), list):  # a tuple
            return f'"[" {f" {self._comma} ".join(map(self._value, fixed))} "]"'
        least, most = (shapes.count(lark, branch, key) for key in ("minItems", "maxItems"))
        return f'"[" {lark.listed(self._value(items), self._comma, least or 0, most)} "]"'

    def _object(self, branch: Schema, *, top: bool) -> str:
        lark = self._lark
        shapes.note_unenforced(lark, branch)

        def member(key: str | None, schema: Any) -> str:
            return lark.rule(f"{self._notation.key_rule(lark, key, top=top)} {self._value(schema)}")

        inside = shapes.members(lark, branch, member, self._comma, top)
        opening, closing = self._notation.brackets if top else _BRACES
        return f'"{opening}" {inside} "{closing}"'

    def _either(self, choices: list[str]) -> str:
        if not choices:
            raise refusal("has a schema that no value can satisfy", "tools")
        return self._lark.either(choices)
