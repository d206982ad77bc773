"""Shows a reply as it streams, and sums it up afterwards."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from itertools import cycle
from typing import Annotated

import typer

from forerun.cli import console
from forerun.engine.results import BONUS, CORRECTED, PLAIN, Reply, Token
from forerun.parts import Content, Part, Thought, fields
from forerun.requests.request import Request
from forerun.runtime import Runtime

_HELP = "Mark each token by its origin: a drafter, corrected or bonus."
ShowDrafts = Annotated[bool, typer.Option("--show-drafts", help=_HELP)]

# Underline and bold tell the target's own tokens apart for those who cannot tell red from green.
_TARGET_STYLES = {PLAIN: None, CORRECTED: "4;31", BONUS: "1;34"}
_DRAFTER_STYLES = ("32", "36", "35", "33")


class ReplyPrinter:
    """Writes answers to stdout, and reasoning that is apart to stderr.

    `show_drafts` writes every token to stdout, with its origin as a colour or as `[origin|text]`.
    """

    def __init__(self, *, show_drafts: bool) -> None:
        # Of the latest reply, even if that was interrupted: what the model should see of it later.
        self.text = ""
        self._show_drafts = show_drafts
        self._in_reasoning = False
        self._coloured = show_drafts and console.has_colour(sys.stdout)
        # A drafter takes the next colour when it first appears, and keeps it from reply to reply.
        self._styles = defaultdict(cycle(_DRAFTER_STYLES).__next__, _TARGET_STYLES)
        self._open = PLAIN  # the origin whose bracket is open
        self._mid_line = False

    def stream(self, runtime: Runtime, request: Request) -> Reply:
        """Print the reply to `request`. However it ends, the work stops and the line is ended."""
        self.text, self._in_reasoning = "", False
        reading = request.reading
        apart = reading and reading.apart and not self._show_drafts
        # Given its whole reply back, a template that keeps reasoning lets the next turn reuse it.
        keeps_text = not (reading and reading.parser.has_special_tags)
        origins: Counter[str] = Counter()
        reply = None
        try:
            with closing(runtime.stream(request)) as events:
                for event in events:
                    self.text += event.text if keeps_text else fields(event.parts)["content"]
                    origins.update(token.origin for token in event.tokens)
                    if apart:
                        self._write_parts(event.parts)
                    else:
                        self._write("".join(map(self._mark, event.tokens)))
                    reply = event.reply
        finally:
            self._end_reasoning()
            self._write(self._switch_to(PLAIN))
            self._write("\n" if self._mid_line else "")
        assert reply is not None
        if self._show_drafts:
            self._print_legend(origins)
        console.note(summary(reply), console.DIM)
        return reply

    def _write_parts(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, Thought):
                self._in_reasoning = True
                console.note(part.text, console.DIM, end="")
            elif isinstance(part, Content):
                self._end_reasoning()
                self._write(part.text)

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            self._in_reasoning = False
            console.note("\n")

    def _mark(self, token: Token) -> str:
        if self._coloured:
            return console.paint(token.text, self._styles[token.origin], sys.stdout)
        if self._show_drafts and token.text:
            return self._switch_to(token.origin) + token.text
        return token.text

    def _switch_to(self, origin: str) -> str:
        was, self._open = self._open, origin
        if origin == was:
            return ""
        return ("" if was == PLAIN else "]") + ("" if origin == PLAIN else f"[{origin}|")

    def _write(self, text: str) -> None:
        if not text:
            return
        self._mid_line = not text.endswith("\n")
        if self._coloured:  # already safe, and the escapes are ours
            console.write_exactly(text)
        else:
            console.write(text)

    def _print_legend(self, origins: Counter[str]) -> None:
        counts = [
            console.paint(f"{origin} {count}", self._styles[origin], sys.stderr)
            for origin, count in origins.most_common()
        ]
        print("tokens by origin:", ", ".join(counts), file=sys.stderr, flush=True)


def summary(reply: Reply) -> str:
    """The statistics line."""
    stats = reply.stats
    parts = [_count(stats.completion_tokens, "token")]
    if reply.finish_reason == "length":
        parts[0] += " (the limit)"
    if stats.target_passes and stats.decode_s > 0:
        decoded = stats.completion_tokens - 1
        parts.append(f"{decoded / stats.decode_s:.1f} tokens/s")
        parts.append(f"{decoded / stats.target_passes:.2f} per pass")
    if stats.drafted:
        parts.append(f"{stats.accepted} of {stats.drafted} drafted accepted")
    if predicted := stats.accepted_prediction_tokens + stats.rejected_prediction_tokens:
        parts.append(f"{stats.accepted_prediction_tokens} of {predicted} predicted accepted")
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    prompt = f"{_count(stats.prompt_tokens, 'prompt token')}{cached} in {stats.first_token_s:.2f} s"
    return f"{', '.join(parts)}; {prompt}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
