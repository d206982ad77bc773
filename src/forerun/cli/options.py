"""The flags that commands share, spelled once."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from forerun.engine.request import Options
from forerun.engine.settings import BACKENDS, DTYPES, Settings
from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams, check_whole


@dataclass(frozen=True)
class _Flag:
    field: str
    type: Any
    metavar: str | None
    help: str
    parse: Callable[[Any], Any] = lambda value: value  # from typer's value to the field's
    spelling: str | None = None

    def parameter(self, default: Any) -> inspect.Parameter:
        spelling = self.spelling or "--" + self.field.replace("_", "-")
        if get_origin(self.type) is list:
            default = None  # not given: the field keeps its default
        option = typer.Option(spelling, metavar=self.metavar, help=self.help)
        return inspect.Parameter(
            self.field,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[self.type if self.type is bool else self.type | None, option],
        )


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


_MODEL_FLAGS = (
    _Flag("model", str, "ID|FOLDER", "The target model: a hub id or a folder."),
    _Flag(
        "draft",
        list[str],
        "DRAFTER",
        "auto (the default), none, lookup, quantized, skip[:LAYERS], py:module:factory, or the hub "
        "id or folder of a model or of Medusa heads. Repeat it to combine.",
        tuple,
    ),
    _Flag("gamma", str, "auto|N", "The draft length. A fixed one always drafts.", _gamma),
    _Flag("dtype", str, "DTYPE", f"{', '.join(DTYPES)}. auto is the checkpoint's own."),
    _Flag("draft_dtype", str, "DTYPE", "The same for a draft model. auto is the fastest."),
    _Flag("backend", str, "|".join(BACKENDS), "auto is native wherever that can run the model."),
    _Flag("device", str, "DEVICE", "A torch device, such as cuda."),
    _Flag("threads", int, "N", "CPU threads. By default, one for each usable core."),
    _Flag("context", int, "N", "The most tokens in a prompt and its reply."),
    _Flag("trust_remote_code", bool, None, "Let the torch back end run a checkpoint's own code."),
)

_SAMPLING_FLAGS = (
    _Flag("max_tokens", int, "N", "The most tokens in a reply."),
    _Flag("temperature", float, "T", "0 is greedy: the default, unless the model samples."),
    _Flag("top_k", int, "K", "Sample from the K likeliest tokens. 0 is off."),
    _Flag("top_p", float, "P", "Sample from the likeliest tokens that together hold P."),
    _Flag("min_p", float, "P", "Drop tokens less than P times as likely as the likeliest."),
    _Flag("repetition_penalty", float, "X", "Above 1, discourages tokens already seen."),
    _Flag("presence_penalty", float, "X", "Taken off the logit of each token in the reply."),
    _Flag("frequency_penalty", float, "X", "The same, for each time that it occurs."),
    _Flag("logit_bias", list[str], "ID=BIAS", "Add to a token's logit. Repeatable.", _logit_bias),
    _Flag("seed", int, "N", "Makes sampling repeatable."),
    _Flag("stop", list[str], "TEXT", "End the reply before this text. Repeatable.", tuple),
    _Flag("system", str, "TEXT", "A system message."),
    _Flag("raw", bool, None, "Complete the prompt as it is, without the chat template."),
    _Flag(
        "template_args",
        list[str],
        "KEY=VALUE",
        "A variable for the chat template, read as JSON if it is JSON. Repeatable.",
        _template_args,
        "--template-arg",
    ),
)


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
    groups: dict[str, tuple[Settings | Options, list[_Flag]]] = {}
    for name, parameter in own.items():
        hint = hints[name]
        kind, *extras = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        if kind is not Settings and kind is not Options:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint))
            continue
        defaults = kind() if parameter.default is parameter.empty else parameter.default
        omitted = {*own, *(field for extra in extras for field in extra.fields)}
        offered = _MODEL_FLAGS if kind is Settings else _SAMPLING_FLAGS
        flags = [flag for flag in offered if flag.field not in omitted]
        groups[name] = defaults, flags
        parameters += [flag.parameter(getattr(defaults, flag.field)) for flag in flags]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, (defaults, flags) in groups.items():
            given = [(flag, values.pop(flag.field)) for flag in flags]
            parsed = {flag.field: flag.parse(value) for flag, value in given if value is not None}
            values[name] = replace(defaults, **parsed)
            if isinstance(values[name], Options):
                _check(values[name])
        command(**values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _check(options: Options) -> None:
    """Refuse what is wrong for any model now, not after one has been downloaded and loaded."""
    given = {field.name: getattr(options, field.name) for field in fields(SamplingParams)}
    SamplingParams(**{name: value for name, value in given.items() if value is not None})
    if options.max_tokens is not None:
        check_whole("max_tokens", options.max_tokens, 1)
