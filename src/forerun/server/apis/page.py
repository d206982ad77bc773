"""What the chat page asks: a streamed reply with each token's origin. No other client should."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pydantic import Field

from forerun.engine.results import Event, Token
from forerun.parts import fields
from forerun.requests.options import Options
from forerun.server.protocol import Api, Call, Finished, Json, Service, Writer
from forerun.server.validation import Fields, unknown, validate


class _Ask(Fields):
    messages: list[dict[str, Any]] = Field(min_length=1)
    seed: int | None = None
    plain: bool = False
    cold: bool = False


def _read(body: Mapping[str, Any], service: Service) -> Call:
    given = validate(_Ask, body, {})
    seed = given.seed if service.defaults.seed is None else None
    return Call(
        prompts=[given.messages],
        options=Options(seed=seed, reasoning_format="separate"),
        overrides={"cold": given.cold, "gamma": 0 if given.plain else None},
        writer=lambda _: _Writer(),
        ignored=unknown(given),
    )


class _Writer(Writer):
    """One event for each pass."""

    stream = True

    def whole(self, replies: Sequence[Finished]) -> Json:
        raise NotImplementedError("the page only streams")

    def events(self, index: int, event: Event) -> list[Json]:
        sent: Json = {"tokens": list(map(_token, event.tokens))}
        if event.reply:
            sent |= {"finish_reason": event.reply.finish_reason, "stats": asdict(event.reply.stats)}
        return [sent]


def _token(token: Token) -> Json:
    parts = fields(token.parts)
    return {"origin": token.origin, "content": parts["content"], "reasoning": parts["reasoning"]}


API = Api("/page/reply", _read)
