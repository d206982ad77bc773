"""Regular expressions for the strings of a JSON schema, in the dialect that llguidance reads."""

import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

BUILT_IN_FORMATS = (
    *("date", "date-time", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
FREE_FORMATS = ("binary", "password", "path", "file-path", "directory-path")  # any string will do
# A model that wants a time to end without its offset would otherwise write zeros until its limit.
AT_MOST_NANOSECONDS = r"^[^.]*(?:\.[0-9]{1,9}[^0-9].*)?$"

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str, pad: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}(?:==){pad}|{digit}{{3}}={pad})?"


def _ipv6() -> str:
    """Eight groups, or at most seven around a `::`."""
    group = f"{_HEX}{{1,4}}"

    def groups(least: int, most: int) -> str:
        if not most:
            return ""
        return f"(?:{group}(?::{group}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"

    shortened = (f"{groups(before, before)}::{groups(0, 7 - before)}" for before in range(8))
    return "|".join([groups(8, 8), *shortened, f"::(?:[fF]{{4}}:)?{_IPV4}"])


_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"(?:{_ipv6()})(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
FORMATS = MappingProxyType(
    {f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)}
    | {
        "base64": _base64("[A-Za-z0-9+/]", ""),
        "base64url": _base64("[A-Za-z0-9_-]", "?"),
        "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
        "ipv4interface": _IPV4_INTERFACE,
        "ipv6interface": _IPV6_INTERFACE,
        "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    }
)
# Lookaheads that open the patterns of pydantic's Decimal and zod's email, each with a pattern that
# asks the same of the whole string.
_LEADING_LOOKAHEADS = (
    (r"(?!^[-+.]*$)", r"[^-+.]"),
    (r"(?!\.)", r"^(?:[^.][\s\S]*)?$"),
    (r"(?!.*\.\.)", r"^(?:\.?[^.])*\.?$"),
)
# An escape, a character class, the opening of a lookaround, or any other character.
_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)


def without_lookarounds(pattern: str) -> tuple[list[str], bool]:
    """Patterns that together admit all that `pattern` does, and whether they admit no more."""
    others = []
    for lookahead, equivalent in _LEADING_LOOKAHEADS:
        if pattern.startswith("^" + lookahead) and not _has_branches(pattern):
            pattern = pattern.replace(lookahead, "", 1)
            others.append(equivalent)
    kept, depth = "", 0  # the depth of brackets inside a lookaround
    for atom in _ATOM.findall(pattern):
        if depth or atom in ("(?=", "(?!", "(?<=", "(?<!"):
            depth += atom.startswith("(") - (atom == ")")
        elif atom not in (r"\b", r"\B"):
            kept += atom
    return [kept, *others], kept == pattern


def count_repeats(pattern: str) -> int:
    return sum(atom in ("?", "*", "{") for atom in _ATOM.findall(pattern.replace("(?:", "(")))


def one_of(texts: Iterable[str]) -> str:
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)
    return f"^(?:{'|'.join(escaped)})$"


def of_string(schema: Mapping[str, Any]) -> str | None:
    """The one pattern that a schema for strings amounts to, if there is one."""
    if schema.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}$"
    name, pattern = schema.get("format"), schema.get("pattern")
    if schema == {"format": "uuid"}:
        return f"^{_uuid(_HEX, _HEX)}$"
    if schema.keys() == {"format"} and isinstance(name, str) and name in FORMATS:
        return f"^(?:{FORMATS[name]})$"
    if schema.keys() == {"pattern"} and isinstance(pattern, str):
        return pattern if without_lookarounds(pattern)[0] == [pattern] else None
    return None


def for_whole_text(pattern: str) -> str | None:
    """What a whole text must match for `pattern` to be found in it, if that is easily said."""
    atoms = _ATOM.findall(pattern)
    starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
    inner = atoms[starts : len(atoms) - ends]
    if "^" in inner or "$" in inner or ((starts or ends) and _has_branches(pattern)):
        return None
    return f"{'' if starts else '(?s:.*)'}(?:{''.join(inner)}){'' if ends else '(?s:.*)'}"


def _has_branches(pattern: str) -> bool:
    """Whether a `|` stands outside every bracket."""
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += atom.startswith("(") - (atom == ")")
        if atom == "|" and not depth:
            return True
    return False
