"""Telling a client what in its request had no effect, without refusing the request."""

from collections.abc import Sequence

from forerun.errors import log
from forerun.requests.request import Request

WARNING_HEADER = "X-Forerun-Warning"
MAX_NAMED = 32  # fields named in one response, and in the whole log
# With these, the headers stay under the 4 KiB that nginx takes from a server by default.
_NAME_CHARS = 48
_WARNING_CHARS = 300
_MAX_WARNINGS = 5


class Notices:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def report(
        self, ignored: Sequence[str], requests: Sequence[Request]
    ) -> list[tuple[bytes, bytes]]:
        """The response's warning headers. The engine logs its requests' warnings itself."""
        names = [_printable(name, _NAME_CHARS) for name in ignored[:MAX_NAMED]]
        self._log(names)
        warnings = dict.fromkeys(warning for request in requests for warning in request.warnings)
        lines = [_printable(warning, _WARNING_CHARS) for warning in warnings]
        if len(lines) > _MAX_WARNINGS:
            lines[_MAX_WARNINGS:] = [f"and {len(lines) - _MAX_WARNINGS} more warnings"]
        if names:
            more = " and more" if len(ignored) > len(names) else ""
            lines.insert(0, f"ignored fields: {', '.join(names)}{more}")
        return [(WARNING_HEADER.lower().encode(), line.strip().encode()) for line in lines]

    def _log(self, names: Sequence[str]) -> None:
        new = [name for name in names if name not in self._logged][: MAX_NAMED - len(self._logged)]
        if new:
            self._logged.update(new)
            log.warning("ignored request fields: %s", ", ".join(new))


def _printable(text: str, limit: int) -> str:
    """Printable ASCII, so that a client's text cannot end a header or steer a terminal."""
    escaped = "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in text[: limit + 1])
    return escaped if len(escaped) <= limit else escaped[:limit] + "..."
