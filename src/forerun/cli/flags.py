"""Flags made from declared options, and the few others that several commands take."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, replace
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from forerun.declared import Declaration, Declared, declarations
from forerun.errors import ForerunError
from forerun.grammar.response_format import with_schema
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.textfile import read_text

AsJson = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]
JsonSchema = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON Schema to fit. A reply cut short fails.")
]

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_SCALES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12, "P": 1e15}


def _large_number(text: str) -> float:
    scale = _SCALES.get(text[-1:].upper())
    try:
        return float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number such as 70e9, 70B or 2T") from None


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


# For the fields of `Settings` and `Options` that are not typed as they are held: typer's type, and
# the way from that to the value.
_READERS: Mapping[str, tuple[Any, Callable[[Any], Any]]] = {
    "model": (str, str),
    "draft": (list[str], tuple),
    "gamma": (str, lambda text: int(text) if text.isdecimal() else text),
    "chat_template": (Path, read_text),
    "logit_bias": (list[str], _logit_bias),
    "stop": (list[str], tuple),
    "template_args": (list[str], _template_args),
}
_ANY_READERS: Mapping[str, tuple[Any, Callable[[Any], Any]]] = {"language": (list[str], tuple)}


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


class _Group:
    """The flags that stand in for one `Declared` parameter of a command."""

    def __init__(self, kind: type[Declared], defaults: Any, omitted: set[str]) -> None:
        self._make = functools.partial(replace, defaults) if isinstance(defaults, kind) else kind
        self._readers = _READERS if issubclass(kind, Settings | Options) else _ANY_READERS
        self.flags = [
            self._flag(field, declared, getattr(defaults, field.name, field.default))
            for field, declared in declarations(kind)
            if declared.flag is not None and field.name not in omitted
        ]

    def _flag(self, field: Field[Any], declared: Declaration, default: Any) -> inspect.Parameter:
        kind: Any = self._readers.get(field.name, get_args(field.type) or [field.type])[0]
        repeats = get_origin(kind) is list
        option = typer.Option(
            declared.spelling or "--" + field.name.replace("_", "-"),
            metavar=declared.flag or None,
            help=declared.help + " Repeatable." * repeats,
            parser=_large_number if declared.flag == "NUMBER" else None,
        )
        if declared.flag == "NUMBER" and default is not None:
            default = f"{default:g}"  # as it could be typed
        # typer takes ... for a flag that must be given. None leaves a field at its default.
        default = ... if default is MISSING else None if repeats else default
        annotation: Any = Annotated[kind if kind is bool else kind | None, option]
        return inspect.Parameter(field.name, _KEYWORD, default=default, annotation=annotation)

    def take(self, values: dict[str, Any]) -> Declared:
        """Remove the values of these flags, and make the parameter's value of them."""
        given = {}
        for flag in self.flags:
            if (value := values.pop(flag.name)) is not None:
                reader = self._readers.get(flag.name)
                given[flag.name] = reader[1](value) if reader else value
        return self._make(**given)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter of a `Declared` type, such as `Settings`, into its fields' flags.

    That parameter's default, if it has one, gives the flags' defaults.
    """
    hints = get_type_hints(command, include_extras=True)
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        hint = hints[name]
        kind, *extras = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        if isinstance(kind, type) and issubclass(kind, Declared):
            omitted = {field for extra in extras for field in extra.fields}
            groups[name] = _Group(kind, parameter.default, omitted)
            parameters += groups[name].flags
        else:
            parameters.append(parameter.replace(kind=_KEYWORD, annotation=hint))

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        declared = {name: group.take(values) for name, group in groups.items()}
        command(**values, **declared)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
