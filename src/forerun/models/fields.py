"""Typed access to the values in config.json.

This is not a pydantic model because every start reads a config, and importing pydantic and
building one model takes 0.1 to 0.2 s, over a tenth of a warm start.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import ForerunError, UnsupportedError

_SHOWN = 60


@dataclass(frozen=True)
class Fields:
    """Each getter takes null for absent, and refuses a missing value that has no default."""

    values: Mapping[str, Any]
    model_name: str
    place: str = "config.json"  # where in the model's files they are

    def count(
        self, key: str, default: int | None = None, *, low: int = 1, high: int = 2**31 - 1
    ) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            raise self.invalid(key, f"a whole number from {low} to {high:,}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, above: float = 1e-30) -> float:
        value = self._get(key, default)
        # The bounds keep products and quotients of these values finite.
        if type(value) not in (int, float) or not above < value < 1e30:
            raise self.invalid(key, f"a number above {round(above)}")
        return float(value)

    def optional_number(self, key: str) -> float:
        """For a setting that is off, as 0, unless it is given."""
        return 0.0 if self.values.get(key) in (None, 0) else self.number(key)

    def numbers(self, key: str, count: int) -> list[float]:
        return [item.number(key) for item in self._items(key, count)]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def counts(self, key: str, layers: int, *, low: int = 1) -> list[int]:
        """One for each layer. A single number stands for all."""
        if not isinstance(self.values.get(key), list):
            return [self.count(key, low=low)] * layers
        return [item.count(key, low=low) for item in self._items(key, layers)]

    def flags(self, key: str, layers: int) -> list[bool]:
        return [item.flag(key) for item in self._items(key, layers)]

    def indices(self, key: str) -> set[int]:
        """Some layers, by their numbers; none if the key is absent."""
        values = self._get(key, [])
        if not isinstance(values, list) or not all(type(value) is int for value in values):
            raise self.invalid(key, "a list of layers")
        return set(values)

    def nested(self, key: str) -> "Fields":
        """The object under `key`; an empty one if there is none."""
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return self.holding(values)

    def updated(self, **values: object) -> "Fields":
        return self.holding({**self.values, **values})

    def holding(self, values: Mapping[str, Any]) -> "Fields":
        """Other values from the same place."""
        return replace(self, values=values)

    def refuse(self, key: str, feature: str) -> None:
        """Raise if `key` is set, since it asks for a `feature` that a `ModelSpec` lacks."""
        if self.values.get(key):
            raise self.unsupported(key, feature)

    def invalid(self, key: str, expected: str) -> ForerunError:
        value = self.values.get(key)
        shown = value[:_SHOWN] if isinstance(value, list | str) else value  # it may be very long
        found = f"{shown!r:.{_SHOWN}}" if key in self.values else "missing"
        return ForerunError(
            f"{key} is {found} in the {self.place} of {self.model_name}, but must be "
            f"{expected}. Mend the file, or download it again."
        )

    def unsupported(self, key: str, feature: str) -> UnsupportedError:
        return UnsupportedError(
            f"{key} in the {self.place} of {self.model_name} asks for {feature}, which the native "
            "back end lacks. Use --backend torch.",
            f"{key} asks for {feature}",
        )

    def _items(self, key: str, count: int) -> list["Fields"]:
        """Each item of a list, alone under the list's key."""
        values = self.values.get(key)
        if not isinstance(values, list) or len(values) != count:
            raise self.invalid(key, f"a list of {count} values")
        return [self.holding({key: value}) for value in values]

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        return default if value is None else value
