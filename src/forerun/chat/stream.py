"""From a reply's tokens to its text and its parts, with stop strings applied."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from forerun.chat.parser import Kind, Parser, Piece, Place
from forerun.chat.spacing import usual_turn, with_layout
from forerun.parts import Content, Part, Released, Thought, ToolCall, fields, joined
from forerun.tokenizer.detokenizer import Stops, TextStream
from forerun.tokenizer.specials import unmarked


@dataclass(frozen=True)
class Reading:
    """How to split one request's replies."""

    parser: Parser
    start: Place  # where the prompt leaves off
    apart: bool  # whether the caller takes the parts. If not, stops apply to the whole text
    is_rewritten: bool  # whether we, and not the template, will write it into the next prompt


class WholeText:
    """Stops cut the text first, and the parts follow from what is left."""

    def __init__(self, text: TextStream, reading: Reading | None) -> None:
        self._text = text
        self._parser = reading.parser if reading else None
        self._place = reading.start if reading else Place()

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    @property
    def is_reasoning(self) -> bool:
        return self._place.kind is Kind.REASONING

    def push(self, token: int) -> Released:
        return self._split(self._text.push(token), last=self._text.stopped)

    def flush(self, *, cut: bool) -> Released:
        return self._split(self._text.flush(), last=True)

    def _split(self, text: str, *, last: bool) -> Released:
        pieces = [Piece(Kind.CONTENT, text)]
        if self._parser:
            self._place, pieces = self._parser.feed(self._place, text)
            pieces += self._parser.finish(self._place) if last else []
        return text, [part for piece in pieces for part in _text_parts(piece.kind, piece.text)]


class PartsFirst:
    """Stops apply to the content alone, so none cuts the reasoning or a call."""

    def __init__(self, reading: Reading, stop: Sequence[str], seed: Sequence[int]) -> None:
        """The ids of calls follow from `seed` and the reply, so that they repeat as it does."""
        self._parser, self._place = reading.parser, reading.start
        self._stops = Stops(list(map(self._parser.marks.mark, stop)))
        self._seed = seed
        self._is_rewritten = reading.is_rewritten
        self._texts: list[str] = []  # marked
        self._parts: list[Part] = []
        self._written = hashlib.blake2b(digest_size=8)

    @property
    def stop_string(self) -> str | None:
        return self._stops.found and self._parser.marks.spell(self._stops.found)

    @property
    def is_reasoning(self) -> bool:
        return self._place.kind is Kind.REASONING

    def push(self, token: int) -> Released:
        self._written.update(b"%d " % token)
        self._place, pieces = self._parser.step(self._place, token)
        return self._release(pieces)

    def flush(self, *, cut: bool) -> Released:
        text, parts = self._release([*self._parser.finish(self._place), Piece(Kind.MARKUP, "")])
        # With tools, SmolLM3 often answers inside its reasoning, and agents read only content.
        if self._parser.syntax and not (cut or self._stops.found):
            whole = joined(self._parts)
            if len(whole) == 1 and isinstance(whole[0], Thought):
                parts.append(Content(whole[0].text))
        return text, parts

    def _release(self, pieces: Iterable[Piece]) -> Released:
        text = ""
        parts: list[Part] = []
        for kind, marked, calls in pieces:
            self._texts.append(marked)
            is_content = kind is Kind.CONTENT
            content = unmarked(self._stops.extend(marked) if is_content else self._stops.flush())
            text += content
            parts += _text_parts(Kind.CONTENT, content)
            if self._stops.found:
                break
            if not is_content:
                text += unmarked(marked)
                # An unfinished call shows its special tokens, or it could not be read.
                shown = self._parser.marks.spell(marked) if kind is Kind.CALL else unmarked(marked)
                parts += _text_parts(kind, shown)
                parts += [ToolCall(self._next_id(), *call) for call in calls]
                if calls and self._is_rewritten:
                    parts[-1] = self._with_layout(self._parts + parts)
        self._parts += parts
        return text, parts

    def _with_layout(self, parts: list[Part]) -> ToolCall:
        calls, reply = [part for part in parts if isinstance(part, ToolCall)], fields(parts)
        functions = ({"name": each.name, "arguments": json.loads(each.arguments)} for each in calls)
        usual = usual_turn(self._parser.format, reply["reasoning"], reply["content"], functions)
        written = self._parser.marks.spell("".join(self._texts))
        return replace(calls[-1], id=with_layout(calls[-1].id, usual, written))

    def _next_id(self) -> str:
        self._written.update(repr(self._seed).encode())
        return f"call_{self._written.hexdigest()}"


def _text_parts(kind: Kind, text: str) -> list[Part]:
    if not text or kind is Kind.MARKUP:
        return []
    return [Thought(text) if kind is Kind.REASONING else Content(text)]
