"""Renders a chat so that no message is missing from the text."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forerun.chat.messages import Chat, Message, with_function, with_parts
from forerun.chat.template.probe import MARKER, MARKERS
from forerun.chat.template.renderer import ChatTemplate
from forerun.chat.template.rewrites import Fit, rewritten
from forerun.errors import RequestError


class Whole(NamedTuple):
    text: str
    messages: list[Message]  # as the template was given them
    warnings: list[str]


def render_whole(
    template: ChatTemplate,
    chat: Chat,
    fit: Fit,
    variables: Mapping[str, Any],
    check_cancelled: Callable[[], None] = lambda: None,
) -> Whole:
    if chat.continue_final:
        variables = {**variables, "add_generation_prompt": False}

    def render(messages: list[Message]) -> str:
        wrapped = with_parts(messages, fit.shows.part_roles)
        return template.render(wrapped, variables, check_cancelled)

    messages, warnings = rewritten(list(chat.messages), fit)
    warnings += _check_shown(chat, fit, render)
    if not chat.continue_final:
        return Whole(render(messages), messages, warnings)

    # The text ends where the last content does. The space shows whether the template trims it.
    *earlier, final = messages
    mark = str(secrets.randbits(64))
    marked = final | {"content": f"{final['content']}{mark} "}
    text, found, rest = render([*earlier, marked]).rpartition(mark)
    if chat.messages[-1]["role"] != "assistant" or not found:
        raise RequestError(
            "continue_final_message needs a last message that is the assistant's, and that the "
            "chat template shows. Add one, or leave the option out.",
            "continue_final_message",
        )
    trims = final["content"] and not rest.startswith(" ")
    return Whole(text.rstrip() if trims else text, messages, warnings)


def _check_shown(chat: Chat, fit: Fit, render: Callable[[list[Message]], str]) -> list[str]:
    """No probe can speak for every chat, so this one is rendered with markers for its texts."""
    places: dict[str, tuple[str, int]] = {}

    def mark(field: str, index: int) -> str:
        places[text := MARKER.format(len(places))] = field, index
        return text

    # Text that the template takes for reasoning may go, as past reasoning does.
    shows = fit.shows
    forgets = shows.text_beside_calls and not (shows.past_text_beside_calls or fit.writes_calls)
    marked = [dict(message) for message in chat.messages]
    for i, message in enumerate(marked):
        calls = message.get("tool_calls")
        if message["content"].strip():
            message["content"] = "Text." if calls and forgets else mark("content", i)
        if calls:
            message["tool_calls"] = [with_function(c, name=mark("tool calls", i)) for c in calls]
        if "name" in message and message["role"] != "tool":  # a tool's name repeats the call's
            message["name"] = mark("name", i)

    found = set(MARKERS.findall(render(rewritten(marked, fit)[0])))
    lost = [place for text, place in places.items() if text not in found]
    for field, index in lost:
        if field != "name":
            raise RequestError(
                f"The chat template would drop the {field} of messages[{index}], and has no other "
                "place for it. Put it into the last message, or leave it out.",
                "messages",
            )
    unread = "The chat template does not read a message's name. Put it in the content."
    return [unread] if lost else []
