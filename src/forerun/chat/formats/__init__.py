"""One module for each family of reply formats, with `FORMATS`. A file here needs no other entry."""

from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules

from forerun.chat.format import THINK, Format, Reasoning
from forerun.chat.formats.tool_call import TOOL_CALL as GENERIC
from forerun.chat.template.renderer import template_of
from forerun.tokenizer.codec import Codec

__all__ = ["GENERIC", "recognise"]
_REASONINGS = (THINK, Reasoning("[THINK]", "[/THINK]", ""))


def known_formats() -> list[Format]:
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return [format for module in modules for format in module.FORMATS]


def recognise(codec: Codec) -> tuple[Format, bool]:
    """The model's format, and whether its calls are known. If not, they are `GENERIC`'s."""
    source = template_of(codec).source.replace("\\", "")  # it may escape its quotes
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
    if format.result_tags and format.result_tags[0] in source:
        format = replace(format, result_tags=None)
    return format, found is not None
