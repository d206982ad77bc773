"""Chat templates, rendered as transformers renders them and inside Jinja's sandbox."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from forerun.chat.messages import Message, clean_messages
from forerun.chat.template.recast import TemplateRefusal, recast, with_parts
from forerun.chat.template.sandbox import BoundedEnvironment, Budget
from forerun.errors import ForerunError, RequestError
from forerun.tokenizer.codec import Codec

_Arguments = Mapping[str, Any] | None


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], name: str) -> None:
        self._environment = BoundedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        self._environment.globals.update(
            raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        try:
            tree = self._environment.parse(source)
            self._names = frozenset(node.name for node in tree.find_all(nodes.Name))
            self._template = self._environment.load(tree)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ForerunError(
                f"The chat template of {name} is not valid Jinja ({_summary(error)}). "
                "Mend it, or use --raw."
            ) from error
        self.source = source
        self._name = name
        self._defaults = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **named_tokens,
        }
        # A model may have roles of its own, such as "ipython", which its template compares with.
        self._roles = frozenset(re.findall(r"""role['"\]\s]*==\s*['"](\w+)['"]""", source))

    def reads(self, variable: str) -> bool:
        return variable in self._names

    def render(self, messages: object, arguments: _Arguments) -> str:
        """The text that transformers makes, whatever the template drops."""
        variables = self._variables(arguments)
        return self._run(variables, Budget(lambda: None), self.clean(messages))

    def render_whole(
        self,
        messages: object,
        arguments: _Arguments,
        *,
        continue_final: bool,
        check_cancelled: Callable[[], None],
    ) -> tuple[str, list[str]]:
        """A text that holds every message, and warnings of what was moved or not read."""
        variables, cleaned = self._variables(arguments), self.clean(messages)
        if continue_final:
            variables["add_generation_prompt"] = False
        run = partial(self._run, variables, Budget(check_cancelled))
        fitted, part_roles, warnings = recast(cleaned, run)
        if unread := [name for name in arguments or () if name not in self._names]:
            names = ", ".join(f"{name!a:.40}" for name in unread[:8])
            warnings.append(f"The chat template does not read {names}, given in template_args.")
        if not continue_final:
            return run(with_parts(fitted, part_roles)), warnings

        # The text ends where the last content does. The space shows whether the template trims it.
        *earlier, final = fitted
        mark = str(secrets.randbits(64))
        marked = final | {"content": f"{final['content']}{mark} "}
        text, found, rest = run(with_parts([*earlier, marked], part_roles)).rpartition(mark)
        if cleaned[-1]["role"] != "assistant" or not found:
            raise RequestError(
                "continue_final_message needs a last message that is the assistant's, and that the "
                "chat template shows. Add one, or leave the option out.",
                "continue_final_message",
            )
        trims = final["content"] and not rest.startswith(" ")
        return text.rstrip() if trims else text, warnings

    def clean(self, messages: object) -> list[Message]:
        """A checked copy, in the form that `clean_messages` gives."""
        return list(_plain(clean_messages(messages, self._roles), "messages"))

    def _variables(self, arguments: _Arguments) -> dict[str, Any]:
        arguments = {} if arguments is None else arguments
        if not isinstance(arguments, Mapping) or "messages" in arguments:
            raise RequestError(
                "template_args must map names, other than 'messages', to values.", "template_args"
            )
        return {**self._defaults, **_plain(dict(arguments), "template_args")}

    def _run(self, variables: Mapping[str, Any], budget: Budget, messages: list[Message]) -> str:
        try:
            everything = {**variables, "messages": messages}
            return self._environment.render(self._template, everything, budget)
        except ForerunError:
            raise
        except Exception as error:  # a template is a program, so it can raise anything
            raise TemplateRefusal(
                f"The chat template of {self._name} refused the request ({_summary(error)}). "
                "Change the messages or the template arguments.",
                "messages",
            ) from error


_compiled: WeakKeyDictionary[Codec, ChatTemplate] = WeakKeyDictionary()


def template_of(codec: Codec) -> ChatTemplate:
    """Compiled on first use, since raw prompts and drafts need no valid template."""
    if (source := codec.template_source) is None:
        raise RequestError(
            f"{codec.name} has no chat template, so it cannot take messages. Give one with "
            "--chat-template, complete plain text with --raw, or use another model.",
            "messages",
        )
    if codec not in _compiled:
        if codec.tool_template_source:  # Jinja drops a newline after each tag, and at the end
            sources = (text.removesuffix("\n") for text in (codec.tool_template_source, source))
            source = "{%% if tools %%}\n%s{%%+ else %%}\n%s{%%+ endif %%}" % tuple(sources)  # noqa: UP031
        _compiled[codec] = ChatTemplate(source, codec.named_tokens, codec.name)
    return _compiled[codec]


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


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
