"""Arguments with bare keys, and strings between two delimiters: {city:<|"|>Paris<|"|>,days:2}."""

import re

from forerun.chat.notations import shapes
from forerun.chat.notations.literals import BARE_KEY, Literals
from forerun.grammar.lark import Lark
from forerun.grammar.schema import Schema
from forerun.tokenizer.specials import Marks


class Delimited(Literals):
    brackets = ("{", "}")
    space = ""

    def __init__(self, opens: str, closes: str) -> None:
        self.texts = opens, closes

    def read_string(self, text: str, at: int, marks: Marks) -> tuple[str, int] | None:
        opens, closes = map(marks.mark, self.texts)
        if not text.startswith(opens, at):
            return None
        end = text.index(closes, start := at + len(opens))
        return text[start:end], end + len(closes)

    def write_string(self, value: str) -> str:
        return value.join(self.texts)

    def string_rule(self, lark: Lark, branch: Schema) -> str:
        opens, closes = self.texts
        return f"{lark.text(opens)} {lark.until(shapes.unquoted_text(lark, branch), closes)}"

    def write_key(self, key: str, *, top: bool) -> str:
        return f"{key if re.fullmatch(BARE_KEY, key) else self.write_string(key)}:"

    def key_rule(self, lark: Lark, key: str | None, *, top: bool) -> str:
        if key is None:
            return f'(/{BARE_KEY}/ | {self.string_rule(lark, {})}) ":" {lark.gap()}'
        return f"{lark.text(self.write_key(key, top=top))} {lark.gap()}"
