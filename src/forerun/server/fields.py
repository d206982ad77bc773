"""How a route declares the fields of its body, and how a body is read by that declaration."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forerun.errors import RequestError
from forerun.requests.options import Options
from forerun.sampling.params import SAMPLING_OPTIONS

Json = dict[str, Any]
# Fields that would change the reply and that we lack, each with the values that change nothing.
Lacking = Mapping[str, tuple[object, ...]]
# A route that has one of these fields takes it.
LACKING: Lacking = {
    # OpenAI's
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": ([], ["text"]),
    "moderation": (),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
    # Those of other servers, which their clients send
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "min_tokens": (0,),
    "mirostat": (0,),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}
# How llama.cpp's clients ask for no seed, and for no limit but the context.
_UNSET: Mapping[str, tuple[int, ...]] = {
    "seed": (-1,),
    "max_completion_tokens": (-1,),
    "max_tokens": (-1,),
    "n_predict": (-1, -2),
}


def named_alike(*options: str) -> dict[str, str]:
    """The spellings of fields that have their options' own names."""
    return {name: name for name in options}


# Every route that gives a reply takes these, whether or not its own specification has them.
SAMPLING = named_alike(*SAMPLING_OPTIONS) | {"repeat_penalty": "repetition_penalty"}
TEMPLATE_ARGS = {"chat_template_kwargs": "template_args"}
_Item = TypeVar("_Item")
# A list can have millions of items, so it must not get an error for each.
Many = Annotated[list[_Item], Field(fail_fast=True)]
_Name = Annotated[str | int | float | bool | None, Field(description="a string")]


class Fields(BaseModel):
    """A field that is not known is ignored, and the client is told."""

    # Building every route's validators at once would delay the first token.
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    def unknown(self, known: Collection[str] = ()) -> Iterator[str]:
        """The names of the fields that nothing reads, also inside other fields."""
        yield from (name for name in self.model_extra or () if name not in known)
        for name in type(self).model_fields:
            if isinstance(inner := getattr(self, name), Fields):
                yield from (f"{name}.{each}" for each in inner.unknown())


class Body(Fields):
    """A route's fields. Those that hold an option are only listed, since `Options` checks them."""

    # From a field, such as reasoning.effort, to its option. The first field that is given wins.
    spellings: ClassVar[Mapping[str, str]] = {}
    lacking: ClassVar[Lacking] = {}

    model: Any = None  # every name is served by the one model
    # These tell clients apart. Agents change prompt_cache_key and metadata with each conversation.
    user: _Name = None
    safety_identifier: _Name = None
    cache_salt: _Name = None

    @classmethod
    def take_options(cls, body: Json) -> tuple[Options, list[str]]:
        """Removes their fields from `body`. Also returns the fields that lost to another."""
        values: Json = {}
        fields: dict[str, str] = {}  # that gave each value
        overruled = []
        for field, option in cls.spellings.items():
            outer, _, key = field.rpartition(".")
            holder = body.get(outer) if outer else body
            if not isinstance(holder, dict) or (value := holder.pop(key, None)) is None:
                continue
            value = _as_option(field, option, value)
            fields.setdefault(option, field)
            if values.setdefault(option, value) != value:
                overruled.append(field)
        try:
            return Options(**values), overruled
        except RequestError as error:  # which should name the field as the client spelled it
            option = str(error.field)
            field = fields.get(option, option)
            raise RequestError(str(error).replace(option, field, 1), field) from None

    @classmethod
    def checked(cls, body: Json) -> Self:
        for name, harmless in cls.lacking.items():
            if name in body and name not in cls.model_fields and body[name] not in harmless:
                raise RequestError(f"{name} is not supported by this server; leave it out", name)
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            field = str(first["loc"][0]) if first["loc"] else None
            declared = cls.model_fields.get(field or "")
            if declared and declared.description:  # pydantic would speak of one type in a union
                raise RequestError(f"{field} must be {declared.description}", field) from None
            where = ".".join(f"{step!s:.40}" for step in first["loc"][:4]) or "a field"
            raise RequestError(f"{where} is not valid: {first['msg']}", field) from None


def _as_option(field: str, option: str, value: Any) -> Any:
    if option in ("template_args", "response_format") and not isinstance(value, dict):
        raise RequestError(f"{field} must be an object", field)
    if option == "logit_bias":  # JSON spells its token ids as text
        with suppress(AttributeError, ValueError):  # `Options` refuses anything else
            return {int(token): bias for token, bias in value.items()} or None
    return None if value in _UNSET.get(field, ()) else value
