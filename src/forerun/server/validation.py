"""Reading a request's fields: their types and the server's limits. The engine checks values."""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from forerun.errors import RequestError, check_unicode
from forerun.requests.options import Options
from forerun.server.limits import Limits
from forerun.server.notices import MAX_NAMED

# Fields that would change the reply and that we lack, each with the values that change nothing.
Lacking = Mapping[str, tuple[object, ...]]


class Fields(BaseModel):
    """A field that is not known is ignored, and the client is told."""

    # Building every route's validators at once would delay the first token.
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


_Kind = TypeVar("_Kind", bound=Fields)


def validate(kind: type[_Kind], body: Mapping[str, Any], lacking: Lacking) -> _Kind:
    for name, harmless in lacking.items():
        if name in body and name not in kind.model_fields and body[name] not in harmless:
            raise RequestError(f"{name} is not supported by this server; leave it out", name)
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = str(first["loc"][0]) if first["loc"] else None
        where = ".".join(f"{step!s:.40}" for step in first["loc"][:4]) or "a field"
        raise RequestError(f"{where} is not valid: {first['msg']}", field) from None


def unknown(fields: Fields, known: Collection[str] = ()) -> list[str]:
    """The names of fields that nothing reads, also inside others. One more than can be shown."""

    def names(fields: Fields, known: Collection[str]) -> Iterator[str]:
        yield from (name for name in fields.model_extra or () if name not in known)
        for name in type(fields).model_fields:
            if isinstance(inner := getattr(fields, name), Fields):
                yield from (f"{name}.{each}" for each in names(inner, ()))

    return list(islice(names(fields, known), MAX_NAMED + 1))


def checked(option: str, name: str, value: Any) -> Any:
    """The value of an option that the client spelled `name`, which is what an error calls it."""
    try:
        Options(**{option: value})
    except RequestError as error:
        raise RequestError(str(error).replace(option, name, 1), name) from None
    return value


def stops(stop: object, limits: Limits, name: str = "stop") -> list[str] | None:
    if stop is None:
        return None
    texts = [stop] if isinstance(stop, str) else stop
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be a string or a list of strings", name)
    if len(texts) > limits.stops or any(len(text) > limits.stop_chars for text in texts):
        raise RequestError(
            f"{name} is limited to {limits.stops} strings of {limits.stop_chars} characters", name
        )
    check_unicode("".join(texts), name)
    return texts


def text_at(holder: Mapping[str, Any], key: str, where: str) -> str:
    """`where` is the place of `holder` in the body, such as input[2]."""
    if not isinstance(value := holder.get(key), str):
        raise refusal(where, f"needs {key}, as a string")
    return value


def text_of(content: object, kinds: Mapping[str, str], where: str) -> str:
    """A string, or a list of parts. `kinds` has the key of the text in each type of part."""
    if isinstance(content, str):
        return content
    texts = []
    for place, part in objects(content, where):
        if not isinstance(kind := part.get("type"), str) or kind not in kinds:
            raise refusal(
                place,
                f"has the type {kind!r:.40}; send only text, since no other input is supported",
            )
        texts.append(text_at(part, kinds[kind], place))
    return "\n".join(texts)


def objects(items: object, where: str) -> list[tuple[str, dict[str, Any]]]:
    """Each with its place."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise refusal(where, "must be a string or a list of objects")
    return [(f"{where}[{index}]", item) for index, item in enumerate(items)]


def refusal(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}", where.partition("[")[0].partition(".")[0])
