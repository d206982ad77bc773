"""What in a chat is its users' text, from which no control token may be read."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from forerun.chat.format import Format
from forerun.chat.formats import GENERIC
from forerun.chat.messages import Message
from forerun.chat.template.renderer import template_of
from forerun.errors import RequestError
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.literal import Literals, Quoter

_SPEAKERS = ("system", "user", "assistant")  # any other role passes on what a tool gave


def chat_literals(codec: Codec, format: Format) -> Literals:
    """Tokens that the template puts between turns are controls too.

    DeepSeek's tokenizers, and many fine-tunes', do not call them special.
    """
    tags = (format.reasoning.opens, format.reasoning.closes) if format.reasoning else ()

    @cache
    def frames() -> str:
        turns, text = [{"role": role, "content": "a"} for role in (*_SPEAKERS, "user")], ""
        for chat in (turns, turns[1:]):
            with suppress(RequestError):
                text += template_of(codec).render(chat, None)
        return text

    def is_frame(token: str) -> bool:
        is_tag = token in (*tags, *GENERIC.triggers, *(GENERIC.result_tags or ()))
        return not is_tag and token not in codec.specials and token in frames()

    return Literals(codec, is_frame)


def quoted_messages(messages: list[Message], quote: Quoter) -> list[Message]:
    return [quoted(each, quote, strict=each["role"] not in _SPEAKERS) for each in messages]


def quoted_arguments(arguments: Mapping[str, Any], quote: Quoter) -> dict[str, Any]:
    """`bos_token` and the like are meant as tokens."""
    return {
        name: value
        if str(name).endswith("_token")
        else quoted(value, quote, strict=name == "tools")
        for name, value in arguments.items()
    }


def quoted(value: Any, quote: Quoter, *, strict: bool) -> Any:
    """Every text in it, keys included."""

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return quote(value, strict=strict)
        if isinstance(value, dict):
            return {walk(key): walk(item) for key, item in value.items()}
        return list(map(walk, value)) if isinstance(value, list | tuple) else value

    try:
        return walk(value)
    except RecursionError:
        raise RequestError("The chat holds a value that nests too deeply.", "messages") from None
