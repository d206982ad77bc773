"""A request's prompt, as the draft model was trained to see one."""

from collections.abc import Sequence
from contextlib import suppress

from forerun.chat.formats import GENERIC
from forerun.chat.messages import Chat, Message
from forerun.chat.template.renderer import template_of
from forerun.chat.template.rewrites import Fit
from forerun.chat.template.whole import render_whole
from forerun.errors import ForerunError
from forerun.tokenizer.codec import Codec

# Rendering runs on the engine's thread, so its work is bounded.
_MAX_MESSAGES = 63
_TOKEN_CHARS = 6  # ordinary text has fewer characters than this for each token


def render_chat(codec: Codec, chat: Chat | None, window: int) -> str | None:
    """The recent turns in the draft's own template; None if it has none that takes them."""
    if chat is None or not codec.has_template:
        return None
    with suppress(ForerunError):
        template = template_of(codec)
        recent = chat._replace(messages=_recent_turns(chat.messages, _TOKEN_CHARS * window))
        return render_whole(template, recent, Fit(template.shows, GENERIC), {}).text
    return None


def _recent_turns(messages: Sequence[Message], characters: int) -> list[Message]:
    turns: list[Message] = []
    for message in reversed(messages[-_MAX_MESSAGES:]):
        if characters <= 0:
            break
        turns.insert(0, {"role": message["role"], "content": message["content"][-characters:]})
        characters -= len(message["content"])
    return turns
