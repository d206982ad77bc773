"""From a chat, its tools and an effort to the prompt's text, and to how its reply will begin."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from forerun.chat.format import Format
from forerun.chat.formats import GENERIC, recognise
from forerun.chat.messages import Chat, Message
from forerun.chat.template import history, quoting, strict, thinking
from forerun.chat.template.probe import Shows, probe
from forerun.chat.template.recast import TemplateRefusal
from forerun.chat.template.renderer import template_of
from forerun.chat.tools import Tools
from forerun.errors import RequestError
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.literal import Quoter, unquoted

# The template variables that an effort sets.
SWITCHES = ("enable_thinking", "thinking")
EFFORT_VARIABLES = (*SWITCHES, "reasoning_effort")
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three


class Rendered(NamedTuple):
    text: str  # in which the users' texts are quoted
    chat: Chat  # as the template was given it
    format: Format
    is_reasoning: bool  # whether the prompt leaves the reasoning open
    has_reasoned: bool  # or has closed it
    warnings: list[str]
    writes_calls: bool = False  # whether we write past calls, since the template would not
    tags_answer: bool = False  # whether the prompt asks for tags round the answer


class Prompter:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._format, self._is_known = recognise(codec)
        self.literals = quoting.chat_literals(codec, self._format)

    def render(
        self,
        chat: Chat,
        tools: Tools | None,
        effort: str | None,
        template_args: Mapping[str, Any] | None,
        check_cancelled: Callable[[], None],
    ) -> Rendered:
        render = partial(self._render, chat, tools, effort, template_args, check_cancelled)
        rendered = self.literals.write(render, lambda each: each.text)
        plain = [each | {"content": unquoted(each["content"])} for each in rendered.chat.messages]
        return rendered._replace(chat=Chat(plain, chat.continue_final))

    def _render(
        self,
        chat: Chat,
        tools: Tools | None,
        effort: str | None,
        template_args: Mapping[str, Any] | None,
        check_cancelled: Callable[[], None],
        quote: Quoter,
    ) -> Rendered:
        format, warnings = self._format, []
        generic = tools is not None and not (self._is_known and self._shows.tools)
        if generic:
            format = replace(GENERIC, reasoning=format.reasoning)
            warnings.append(
                "The chat template has no form for tools that Forerun knows, so a plain prompt "
                "lists them. The model may use them poorly."
            )
        variables = self._effort_variables(effort, warnings)
        if template_args is not None and not isinstance(template_args, Mapping):
            raise RequestError("template_args must map names to values.", "template_args")
        if tools and "tools" in (template_args or ()):
            raise RequestError("tools is given twice. Leave it out of template_args.", "tools")
        variables |= quoting.quoted_arguments(template_args or {}, quote)
        must_think = bool(
            format.reasoning and format.reasoning.answer and variables.get(thinking.SWITCH)
        )

        if must_think and tools:  # Granite then makes up the results, in place of calling
            raise RequestError(
                "This model cannot both think and call tools. Leave out the tools, or set the "
                "effort of reasoning to none.",
                "reasoning_effort",
            )

        refusals = []
        for shown in self._tool_variables(None if generic else tools):
            shown = quoting.quoted_arguments(shown, quote)
            for messages, reshaped in self._forms(
                list(chat.messages), format, tools, generic, quote
            ):
                try:
                    text, notes = template_of(self._codec).render_whole(
                        messages,
                        variables | shown,
                        continue_final=chat.continue_final,
                        check_cancelled=check_cancelled,
                    )
                except TemplateRefusal as refusal:
                    refusals.append(refusal)
                    continue
                if must_think:
                    text = thinking.with_instruction(text, template_of(self._codec))
                used = Chat(messages, chat.continue_final)
                rendered = _with_opening(text, used, format, effort, [*warnings, *reshaped, *notes])
                writes_calls = bool(tools) and self._writes_calls(generic)
                return rendered._replace(writes_calls=writes_calls, tags_answer=must_think)
        raise refusals[0]

    def _tool_variables(self, tools: Tools | None) -> Iterator[dict[str, Any]]:
        """Some templates fail on a union or a default, and some show nothing of a linked schema."""
        if tools is None or self._shows.links or not tools.has_links:
            yield {"tools": tools.shown} if tools else {}
        if tools:
            yield {"tools": tools.plainly_shown()}

    def _forms(
        self,
        given: list[Message],
        format: Format,
        tools: Tools | None,
        generic: bool,
        quote: Quoter,
    ) -> list[tuple[list[Message], list[str]]]:
        """The chat in each form that the template might take, the best first, with warnings."""
        # Arguments are quoted once they are parsed, since JSON's escapes can spell anything.
        messages = normal = quoting.quoted_messages(history.normalised(given, format), quote)
        given = quoting.quoted_messages(given, quote)
        has_calls = any(message.get("tool_calls") for message in messages)
        if rewrites := has_calls and self._writes_calls(generic):
            messages = history.calls_in_content(messages, format)
        if history.without_reasoning(messages) != messages and not self._shows.reasoning:
            messages = history.reasoning_in_content(messages, format, has_tools=bool(tools))
        if rewrites:
            messages = history.with_own_layout(messages, normal)
        tags = format.result_tags if tools and self._writes_calls(generic) else None
        if tags and (generic or tags[0] not in template_of(self._codec).source):
            messages = history.with_tagged_results(messages, tags)
        if tools and generic:
            shown = quoting.quoted(tools.shown, quote, strict=True)
            messages = given = history.with_generic_prompt(messages, shown)
        forms = [messages, history.without_reasoning(messages), given]
        if tools:
            forms += [joined := strict.alternating(messages), strict.without_system(joined)]
        return [
            (form, [strict.NOTICE] if len(form) < len(messages) and form is not given else [])
            for i, form in enumerate(forms)
            if form not in forms[:i]
        ]

    def _writes_calls(self, generic: bool) -> bool:
        return generic or (self._is_known and not self._shows.calls)

    def _effort_variables(self, effort: str | None, warnings: list[str]) -> dict[str, object]:
        if effort is None:
            return {}
        wanted: dict[str, object] = dict.fromkeys(SWITCHES, effort != "none")
        wanted["reasoning_effort"] = _LEVELS.get(effort, effort)
        read = {k: value for k, value in wanted.items() if template_of(self._codec).reads(k)}
        if effort != "none" and not read:
            warnings.append("The chat template has no setting for the effort of reasoning.")
        return read

    @cached_property
    def _shows(self) -> Shows:
        return probe(template_of(self._codec))


def _with_opening(
    text: str, chat: Chat, format: Format, effort: str | None, warnings: list[str]
) -> Rendered:
    """Many templates open the reasoning, or close it at once. `none` closes it in any case."""
    if (tags := format.reasoning) is None:
        return Rendered(text, chat, format, False, False, warnings)
    begun = chat.messages[-1]["content"] if chat.continue_final else ""
    tail = text.rstrip().removesuffix(begun.strip()).rstrip()
    opens, closes = tags.opens.rstrip(), tags.closes
    is_reasoning = (
        tail.endswith(opens) or begun.lstrip().startswith(opens)
    ) and closes not in begun
    has_reasoned = tail.endswith(closes) or closes in begun
    if effort == "none" and not chat.continue_final and (is_reasoning or format.next_message):
        text += ("" if is_reasoning else tags.opens) + tags.around + closes
        text += format.next_message + 2 * tags.around
        is_reasoning, has_reasoned = False, True
    return Rendered(text, chat, format, is_reasoning, has_reasoned, warnings)
