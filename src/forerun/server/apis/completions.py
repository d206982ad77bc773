"""OpenAI's completions: text that continues a prompt, or fills the gap before a suffix."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar

from pydantic import Field

from forerun.declared import is_whole
from forerun.engine.results import Delta, TokenLogprob
from forerun.errors import RequestError
from forerun.server.apis.choices import LEAST_LOGPROB, ChoicesBody, ChoiceWriter
from forerun.server.call import Call
from forerun.server.fields import Json, Many, named_alike
from forerun.server.protocol import Api, Writer

_UNSPELLED = 16  # bytes of a prompt in a row that its tokenizer may have dropped or normalised
_Prompt = str | Many[int]


class _Completion(ChoicesBody):
    spellings: ClassVar = {**ChoicesBody.spellings, **named_alike("suffix")}

    prompt: _Prompt | Many[_Prompt] = Field(description="a string, token ids, or a list of those")
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None


def _read(call: Call) -> Writer:
    body, task = call.body, {}
    if body.get("logprobs") is False:  # clients that share one body between both endpoints
        del body["logprobs"]
    limit = None if "max_completion_tokens" in body else body.get("max_tokens")
    if is_whole(limit) and limit == 0:
        body["max_tokens"], task["max_tokens"] = 1, 0  # only the prompt is read
    given, options = call.read(_Completion)
    if given.best_of not in (None, 1, given.n):
        raise RequestError("best_of is not supported; ask for n replies and pick one", "best_of")
    scores_prompt = given.echo and given.logprobs is not None
    if scores_prompt and options.suffix:
        raise RequestError("suffix cannot go with both echo and logprobs; leave one out", "suffix")
    options = replace(options, raw=True, logprobs=given.logprobs, prediction=given.predicted_text())
    is_one = isinstance(given.prompt, str) or all(map(is_whole, given.prompt))
    prompts: list[Any] = [given.prompt] if is_one else list(given.prompt)
    call.prepare(prompts, options, given.n, scores_prompt=scores_prompt, **task)
    return _Writer(call, given, prompts)


class _Writer(ChoiceWriter):
    id_prefix = "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, call: Call, given: _Completion, prompts: list[_Prompt]) -> None:
        super().__init__(call, given)
        decode = call.service.runtime.codec.decode
        texts = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in prompts]
        by_choice = [text for text in texts for _ in range(given.n)]
        # The prompts that are yet to be echoed, and the tokens of those that are scored.
        self._echoes = dict(enumerate(by_choice)) if given.echo else {}
        self._scored = {i: r.prompt_ids for i, r in enumerate(call.requests) if r.scores_prompt}
        # Where each choice's next token starts, in characters from the start of its prompt.
        self._offsets = [len(text) for text in by_choice]

    def _content(self, index: int, delta: Delta, *, last: bool) -> Json:
        echo, prompt_ids = self._echoes.pop(index, ""), self._scored.pop(index, ())
        if not prompt_ids and not delta.logprobs:
            return {"text": echo + delta.text, "logprobs": None}
        offsets = self._prompt_offsets(prompt_ids, echo)
        for token in delta.logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += _characters(self._token_bytes(token.token_id))
        ids = [*prompt_ids, *(token.token_id for token in delta.logprobs)]
        first = [None] if prompt_ids else []  # nothing comes before it, so it has no probability
        scored = [*delta.prompt_logprobs, *delta.logprobs]
        return {
            "text": echo + delta.text,
            "logprobs": {
                "tokens": map(self._name, ids),
                "token_logprobs": chain(first, (max(t.logprob, LEAST_LOGPROB) for t in scored)),
                "top_logprobs": chain(first, map(self._top, scored)),
                "text_offset": iter(offsets),
            },
        }

    def _prompt_offsets(self, ids: Sequence[int], text: str) -> list[int]:
        """A token that the text does not spell, such as an added BOS, takes no room in it."""
        offsets, data, start, characters = [], text.encode(), 0, 0
        for token_id in ids:
            offsets.append(characters)
            spelling = self._token_bytes(token_id)
            if not data.startswith(spelling, start):  # tokenizers add a space to a first word
                spelling = spelling.removeprefix(b" ")
            if (found := data.find(spelling, start, start + len(spelling) + _UNSPELLED)) >= 0:
                offsets[-1] += _characters(data[start:found])
                start, characters = found + len(spelling), offsets[-1] + _characters(spelling)
        return offsets

    def _top(self, token: TokenLogprob) -> Json:
        """Of tokens that are spelled alike, the likeliest stands for all."""
        top: Json = {}
        for each in (*token.top, token):
            top.setdefault(self._name(each.token_id), max(each.logprob, LEAST_LOGPROB))
        return top

    def _name(self, token_id: int) -> str:
        """Parts of a character are spelled in bytes, so that they stay distinct as keys."""
        spelling = self._token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _characters(spelling: bytes) -> int:
    """How many start in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in spelling)


APIS = [Api("/completions", _read)]
