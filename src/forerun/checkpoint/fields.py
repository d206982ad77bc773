"""Typed access to the values in config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError


@dataclass(frozen=True)
class Fields:
    """Each getter takes null for absent, and refuses a missing value that has no default."""

    values: Mapping[str, Any]
    model_name: str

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

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def invalid(self, key: str, expected: str) -> ForerunError:
        found = f"{self.values[key]!r:.60}" if key in self.values else "missing"
        return ForerunError(
            f"{key} is {found} in the config.json of {self.model_name}, but must be {expected}. "
            "Mend the file, or download it again."
        )

    def unsupported(self, feature: str) -> ForerunError:
        return ForerunError(
            f"The config.json of {self.model_name} asks for {feature}, which the native back end "
            "lacks. Use --backend torch."
        )

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        return default if value is None else value
