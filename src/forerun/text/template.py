"""Chat templates, rendered as transformers renders them and inside Jinja's sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun.errors import ForerunError, RequestError
from forerun.text.messages import clean_messages


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], name: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ForerunError(
                f"The chat template of {name} is not valid Jinja ({_summary(error)}). "
                "Mend it, or use --raw."
            ) from error
        self._name = name
        self._defaults = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **named_tokens,
        }
        # A model may have roles of its own, such as "ipython", which its template compares with.
        self._roles = frozenset(re.findall(r"""role['"\]\s]*==\s*['"](\w+)['"]""", source))

    def render(self, messages: object, arguments: Mapping[str, Any] | None) -> str:
        arguments = {} if arguments is None else arguments
        if not isinstance(arguments, Mapping) or "messages" in arguments:
            raise RequestError(
                "template_args must map names, other than 'messages', to values.", "template_args"
            )
        variables = {
            **self._defaults,
            **_plain(dict(arguments), "template_args"),
            "messages": _plain(clean_messages(messages, self._roles), "messages"),
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, so it can raise anything
            raise RequestError(
                f"The chat template of {self._name} refused the request ({_summary(error)}). "
                "Change the messages or the template arguments.",
                "messages",
            ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _plain(value: object, field: str) -> Any:
    """A copy made of JSON types. The sandbox would let a template call other objects' methods."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"{field} may hold only JSON values ({_summary(error)}).", field
        ) from error


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML and non-ASCII, which models never saw."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
