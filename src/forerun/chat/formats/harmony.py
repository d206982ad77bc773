"""gpt-oss: each part of a reply is a message on a channel, and a call is one with a recipient."""

from forerun.chat.format import Format, Frame, Reasoning

_TYPES = (" <|constrain|>~json", " json", "")
_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")

FORMATS = [
    Format(
        signs=("<|channel|>", "<|message|>", "<|start|>"),
        triggers=tuple(f"{channel} to=functions." for channel in _CHANNELS),
        leading_triggers=(" to=functions.",),
        frames=tuple(
            Frame("", f"{header}{kind}<|message|>ARGUMENTS")
            for channel in _CHANNELS
            for header in (f"{channel} to=functions.NAME", f"to=functions.NAME{channel}")
            for kind in _TYPES
        ),
        parallel=False,
        ends=("<|call|>", "<|return|>"),
        reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|>", ""),
        next_message="<|start|>assistant",
        answer_headers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
        other_markup=("<|channel|>commentary<|message|>", "<|end|>"),
    )
]
