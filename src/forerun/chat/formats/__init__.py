"""One module for each family of reply formats, with `FORMATS`. A file here needs no other entry."""

import logging
from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules

from forerun.chat.format import THINK, Format, Reasoning
from forerun.chat.formats.tool_call import TOOL_CALL as GENERIC
from forerun.text.codec import Codec

__all__ = ["GENERIC", "recognise"]
_REASONINGS = (THINK, Reasoning("[THINK]", "[/THINK]", ""))


def known_formats() -> list[Format]:
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return [format for module in modules for format in module.FORMATS]


def recognise(codec: Codec) -> tuple[Format, bool]:
    """The model's format, and whether its calls are known. If not, they are `GENERIC`'s."""
    source = codec.template.source.replace("\\", "")  # it may escape its quotes
    fitting = [
        format
        for format in known_formats()
        if all(sign in source for sign in format.signs)
        and not any(sign in source for sign in format.unlike)
    ]
    found = max(fitting, key=lambda format: sum(map(len, format.signs)), default=None)
    format = found or GENERIC
    if format.reasoning is None:
        spelled = (
            r for r in _REASONINGS if r.closes in source or codec.token_id(r.closes) is not None
        )
        format = replace(format, reasoning=next(spelled, None))
    if codec.response_template is None:
        return format, found is not None

    from forerun.chat import response_template

    try:
        format, has_calls = response_template.applied(codec.response_template, format)
    except ValueError as error:
        logging.getLogger("forerun").warning(
            f"The response_template of {codec.name} is not used, since it has {error}. Replies are "
            "read as the chat template suggests."
        )
        has_calls = False
    return format, has_calls or found is not None
