"""Options that are declared once, as a dataclass's fields, each with its bounds and its help.

The keyword arguments, the flags, the server's sampling fields and the manual's reference all follow
from those declarations.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from forerun.errors import RequestError


class Bounds(NamedTuple):
    holds: Callable[[Any], object]
    wording: str  # finishes "NAME must be"

    def check(self, name: str, value: Any) -> None:
        if not self.holds(value):
            raise RequestError(f"{name} must be {self.wording}, not {value!r:.40}", name)


class Declaration(NamedTuple):
    help: str
    bounds: Bounds | None  # None if only the option's reader can judge a value
    flag: str | None  # what follows the flag in --help; "" for a switch, None if it has no flag
    spelling: str | None  # of the flag, if that does not follow from the name


def option(
    help: str,
    bounds: Bounds | None = None,
    flag: str | None = None,
    default: Any = None,
    spelling: str | None = None,
) -> Any:
    return field(default=default, metadata={Declaration: Declaration(help, bounds, flag, spelling)})


@dataclass(frozen=True)
class Declared:
    """Refuses at once what is wrong for any model, so that a command need not load one first."""

    def __post_init__(self) -> None:
        for each, declaration in declarations(type(self)):
            if declaration.bounds and (value := getattr(self, each.name)) is not each.default:
                declaration.bounds.check(each.name, value)
                if is_whole(value):  # NumPy's integers would overflow, and are not JSON
                    object.__setattr__(self, each.name, int(value))


def declarations(kind: type[Declared]) -> Iterator[tuple[Any, Declaration]]:
    """Each declared field of the dataclass."""
    return ((each, each.metadata[Declaration]) for each in fields(kind) if each.metadata)


def is_whole(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def whole(low: int, high: int | None = None) -> Bounds:
    return Bounds(
        lambda value: is_whole(value) and value >= low and (high is None or value <= high),
        "a whole number " + (f"of {low} or more" if high is None else f"from {low} to {high}"),
    )


def number(low: float, high: float) -> Bounds:
    def holds(value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]

    return Bounds(holds, f"a number from {low:g} to {high:g}")


def one_of(*choices: str) -> Bounds:
    return Bounds(lambda value: value in choices, f"one of {', '.join(choices)}")


TEXT = Bounds(lambda value: isinstance(value, str), "text")
SWITCH = Bounds(lambda value: isinstance(value, bool), "true or false")
