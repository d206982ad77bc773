"""The flags that commands share, made from the declarations of `Settings` and `Options`."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import Field, replace
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from forerun.declared import Declaration, declarations
from forerun.errors import ForerunError
from forerun.grammar.response_format import with_schema
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.textfile import read_text


def _gamma(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text  # "auto", or a mistake that Settings names


def _logit_bias(pairs: list[str]) -> dict[int, float]:
    biases = {}
    for pair in pairs:
        token, _, bias = pair.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise ForerunError(
                f"--logit-bias takes a token id and a number, such as 504=-100, not {pair!r}"
            ) from None
    return biases


def _template_args(pairs: list[str]) -> dict[str, Any]:
    args = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise ForerunError(
                f"--template-arg takes KEY=VALUE, such as enable_thinking=false, not {pair!r}"
            )
        # As a string, Python's "False" would count as true in a template.
        literal = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        try:
            args[key] = json.loads(literal)
        except (ValueError, RecursionError):
            args[key] = text
    return args


# For options that are not typed as they are held: typer's type, and the way from that to the value.
_READERS: Mapping[str, tuple[Any, Callable[[Any], Any]]] = {
    "model": (str, str),
    "draft": (list[str], tuple),
    "gamma": (str, _gamma),
    "chat_template": (Path, read_text),
    "logit_bias": (list[str], _logit_bias),
    "stop": (list[str], tuple),
    "template_args": (list[str], _template_args),
}
_SPELLINGS = {"template_args": "--template-arg", "reasoning_format": "--reasoning"}


def _parameter(field: Field[Any], declared: Declaration, default: Any) -> inspect.Parameter:
    kind: Any = _READERS.get(field.name, get_args(field.type) or [field.type])[0]
    repeats = get_origin(kind) is list
    option = typer.Option(
        _SPELLINGS.get(field.name, "--" + field.name.replace("_", "-")),
        metavar=declared.flag or None,
        help=declared.help + " Repeatable." * repeats,
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if repeats else default,  # if it is not given, the field keeps its default
        annotation=Annotated[kind if kind is bool else kind | None, option],
    )


JsonSchema = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the reply must fit.")
]


def with_json_schema(options: Options, file: Path | None) -> Options:
    if file is None:
        return options
    try:
        document = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise ForerunError(f"{file} is not valid JSON ({error}). Check --json-schema.") from None
    if not isinstance(document, dict):
        raise ForerunError(f'{file} is no JSON Schema, which is an object such as {{"type": ...}}.')
    return replace(options, response_format=with_schema(document))


class Without:
    """Leaves out the flags of some fields: `options: Annotated[Options, Without("raw")]`."""

    def __init__(self, *fields: str) -> None:
        self.fields = fields


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a `Settings` parameter into the model flags, and an `Options` one into sampling flags.

    That parameter's default, if it has one, gives the flags' defaults. A flag whose field has the
    name of another of the command's parameters is left out.
    """
    hints = get_type_hints(command, include_extras=True)
    own = inspect.signature(command).parameters
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Settings | Options, list[inspect.Parameter]]] = {}
    for name, parameter in own.items():
        hint = hints[name]
        kind, *extras = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        if kind is not Settings and kind is not Options:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint))
            continue
        defaults = kind() if parameter.default is parameter.empty else parameter.default
        omitted = {*own, *(field for extra in extras for field in extra.fields)}
        flags = [
            _parameter(field, declared, getattr(defaults, field.name))
            for field, declared in declarations(kind)
            if declared.flag is not None and field.name not in omitted
        ]
        groups[name] = defaults, flags
        parameters += flags

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, (defaults, flags) in groups.items():
            given = {f.name: value for f in flags if (value := values.pop(f.name)) is not None}
            parsed = {k: _READERS[k][1](v) if k in _READERS else v for k, v in given.items()}
            values[name] = replace(defaults, **parsed)
        command(**values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
