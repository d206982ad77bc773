"""OpenAI's completions: text that continues a prompt, or fills the gap before a suffix."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import Field

from forerun.engine.request import Prompt, Request
from forerun.engine.results import TokenLogprob
from forerun.errors import RequestError
from forerun.server.apis import openai
from forerun.server.apis.choices import LEAST_LOGPROB, ChoiceWriter, Delta
from forerun.server.calls import Api, Call, Json, Service
from forerun.server.fields import validate


class _Completion(openai.Common):
    prompt: Any
    suffix: str | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None


def _read(body: Mapping[str, Any], service: Service) -> Call:
    if body.get("logprobs") is False:  # clients that share one body between both endpoints
        body = {**body, "logprobs": None}
    given = validate(_Completion, body, openai.LACKING)
    if given.best_of not in (None, 1, given.n):
        raise RequestError("best_of is not supported; ask for n replies and pick one", "best_of")
    if given.echo and given.logprobs is not None:
        raise RequestError("echo is not supported with logprobs; leave one of them out", "echo")
    prompts = _prompts(given.prompt)
    writer = partial(_Writer, service, openai.framing(given), prompts, given.echo)
    return openai.call(
        given,
        prompts,
        service.limits,
        writer,
        logprobs=given.logprobs,
        raw=True,
        suffix=given.suffix,
    )


def _prompts(prompt: Any) -> list[Prompt]:
    def is_one(value: object) -> bool:
        if isinstance(value, list):
            return all(type(token) is int for token in value)
        return isinstance(value, str)

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise RequestError("prompt must be a string, a list of token ids, or a list of those", "prompt")


class _Writer(ChoiceWriter):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(
        self,
        service: Service,
        framing: openai.Framing,
        prompts: Sequence[Prompt],
        echo: bool,
        _: Sequence[Request],
    ) -> None:
        super().__init__(service, framing)
        codec = service.runtime.codec
        texts = [
            prompt if isinstance(prompt, str) else codec.decode(prompt)  # type: ignore[arg-type]
            for prompt in prompts
        ]
        by_choice = [text for text in texts for _ in range(framing.n)]
        self._echoes = dict(enumerate(by_choice)) if echo else {}  # those not yet sent
        # Where each choice's next token starts, in characters from the start of its prompt.
        self._offsets = [len(text) for text in by_choice]

    def _content(self, index: int, delta: Delta, *, last: bool) -> Json:
        text, logprobs = self._echoes.pop(index, "") + delta.text, delta.logprobs
        if not logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        for token in logprobs:
            offsets.append(self._offsets[index])
            spelling = self._token_bytes(token.token_id)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in spelling)  # UTF-8 leads
        return {
            "text": text,
            "logprobs": {
                "tokens": map(self._name, logprobs),
                "token_logprobs": (max(token.logprob, LEAST_LOGPROB) for token in logprobs),
                "top_logprobs": (
                    {self._name(t): max(t.logprob, LEAST_LOGPROB) for t in (*token.top, token)}
                    for token in logprobs
                ),
                "text_offset": iter(offsets),
            },
        }

    def _name(self, token: TokenLogprob) -> str:
        """Parts of a character are spelled in bytes, so that they stay distinct as keys."""
        spelling = self._token_bytes(token.token_id)
        try:
            spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
        return token.text


APIS = [Api("/completions", _read)]
