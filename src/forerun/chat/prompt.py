"""From a chat, its tools and an effort to the prompt's text, and to how its reply will begin."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from forerun.chat import history
from forerun.chat.format import Format
from forerun.chat.formats import GENERIC, recognise
from forerun.chat.tools import Tools
from forerun.errors import RequestError
from forerun.text.codec import Codec
from forerun.text.messages import Chat, Message
from forerun.text.recast import TemplateRefusal

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The template variables that an effort sets.
SWITCHES = ("enable_thinking", "thinking")
EFFORT_VARIABLES = (*SWITCHES, "reasoning_effort")
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three


class Rendered(NamedTuple):
    text: str
    chat: Chat  # as the template was given it
    format: Format
    is_reasoning: bool  # whether the prompt leaves the reasoning open
    has_reasoned: bool  # or has closed it
    warnings: list[str]
    writes_calls: bool = False  # whether we write past calls, since the template would not


class _Shows(NamedTuple):
    """What a template passes on to the model."""

    tools: bool
    calls: bool
    reasoning: bool


class Prompter:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._format, self._is_known = recognise(codec)

    def render(
        self,
        chat: Chat,
        tools: Tools | None,
        effort: str | None,
        template_args: Mapping[str, Any] | None,
        check_cancelled: Callable[[], None],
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
        if tools and not generic:
            variables["tools"] = tools.shown
        if template_args is not None and not isinstance(template_args, Mapping):
            variables = template_args  # which the template refuses
        elif template_args:
            if tools and "tools" in template_args:
                raise RequestError("tools is given twice. Leave it out of template_args.", "tools")
            variables |= template_args

        *preferred, last = self._forms(list(chat.messages), format, tools if generic else None)

        def attempt(messages: list[Message]) -> Rendered:
            text, notes = self._codec.template.render_whole(
                messages,
                variables,
                continue_final=chat.continue_final,
                check_cancelled=check_cancelled,
            )
            used = Chat(messages, chat.continue_final)
            rendered = _with_opening(text, used, format, effort, [*warnings, *notes])
            return rendered._replace(writes_calls=bool(tools) and self._writes_calls(generic))

        for messages in preferred:
            with suppress(TemplateRefusal):
                return attempt(messages)
        return attempt(last)

    def _forms(
        self, given: list[Message], format: Format, listed: Tools | None
    ) -> list[list[Message]]:
        """The chat in each form that the template might take, the best first."""
        messages = normal = history.normalised(given, format)
        has_calls = any(message.get("tool_calls") for message in messages)
        if rewrites := has_calls and self._writes_calls(listed is not None):
            messages = history.calls_in_content(messages, format)
        if history.without_reasoning(messages) != messages and not self._shows.reasoning:
            messages = history.reasoning_in_content(messages, format)
        if rewrites:
            messages = history.with_own_layout(messages, normal)
        if listed:
            roles = ("system",) if messages[0]["role"] == "system" else ("system", "user")
            return [history.with_generic_prompt(messages, listed.shown, role) for role in roles]
        forms = [messages, history.without_reasoning(messages), given]
        return [form for i, form in enumerate(forms) if form not in forms[:i]]

    def _writes_calls(self, generic: bool) -> bool:
        return generic or (self._is_known and not self._shows.calls)

    def _effort_variables(self, effort: str | None, warnings: list[str]) -> Any:
        if effort is None:
            return {}
        wanted: dict[str, object] = dict.fromkeys(SWITCHES, effort != "none")
        wanted["reasoning_effort"] = _LEVELS.get(effort, effort)
        read = {k: value for k, value in wanted.items() if self._codec.template.reads(k)}
        if effort != "none" and not read:
            warnings.append("The chat template has no setting for the effort of reasoning.")
        return read

    @cached_property
    def _shows(self) -> _Shows:
        tool, call, thought = markers = "Qx7301", "Qx7302", "Qx7303"
        parameters = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
        function = {"name": tool, "description": "A tool.", "parameters": parameters}
        made = {
            "id": "0" * 9,
            "type": "function",
            "function": {"name": call, "arguments": {"a": "b"}},
        }
        turn = {"role": "assistant", "tool_calls": [made]}
        question = {"role": "user", "content": "A question."}
        result = {"role": "tool", "content": "A result.", "tool_call_id": made["id"]}
        reasoned = turn | dict.fromkeys(history.REASONING_KEYS, thought)
        text = ""
        for messages in ([question], [question, turn, result], [question, reasoned, result]):
            with suppress(TemplateRefusal):
                tools = [{"type": "function", "function": function}]
                text += self._codec.template.render(messages, {"tools": tools})
        return _Shows(*(marker in text for marker in markers))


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
