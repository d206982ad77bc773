"""What a notation provides."""

from typing import Any, Protocol

from forerun.chat.lark import Lark
from forerun.chat.marks import Marks
from forerun.sampling.schema import Schema


class Notation(Protocol):
    @property
    def texts(self) -> tuple[str, ...]:
        """Its fixed texts, which may be special tokens."""

    def read(self, text: str, at: int, schema: Schema, marks: Marks) -> tuple[Any, int]:
        """The arguments at that place in a marked text, and their end. Raises `ValueError`."""

    def write(self, arguments: dict[str, Any]) -> str: ...

    def rule(self, lark: Lark, schema: Schema) -> str:
        """A rule for the arguments that the schema allows."""
