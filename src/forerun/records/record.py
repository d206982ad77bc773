"""One entry of a file of prompts, whatever the file's format."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    place: str  # such as "line 3"
    fields: Mapping[str, Any]
    problem: str | None = None  # why it could not be read, if it could not

    def key(self, name: str) -> str | None:
        """How the record spells this field, if it has it."""
        if name in self.fields:
            return name
        return next((key for key in self.fields if plain(key) == plain(name)), None)

    def get(self, name: str) -> Any:
        return None if (key := self.key(name)) is None else self.fields[key]


def plain(name: str) -> str:
    """A field's name, without what people vary as they type one: case, width and padding."""
    return unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold()
