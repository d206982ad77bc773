"""/tokenize and /detokenize, with the fields of llama.cpp's server and of vLLM's at once."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import RequestError
from forerun.requests.options import Options
from forerun.server.defaults import with_defaults
from forerun.server.protocol import Api, Call, Json, Service, answered
from forerun.server.validation import Fields, unknown, validate
from forerun.tokenizer.codec import Codec

_LACKING = {"parse_special": (True,), "chat_template": (), "add_generation_prompt": (True,)}


class _Tokenize(Fields):
    model: Any = None
    # llama.cpp's
    content: str | None = None
    add_special: bool | None = None
    with_pieces: bool = False
    # vLLM's
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Any = None


class _Detokenize(Fields):
    model: Any = None
    tokens: list[int]


def _tokenize(body: Mapping[str, Any], service: Service) -> Call:
    if body.get("continue_final_message") is True and body.get("add_generation_prompt") is False:
        body = {**body, "add_generation_prompt": True}  # which that implies
    given = validate(_Tokenize, body, _LACKING)
    prompts = [p for p in (given.content, given.prompt, given.messages) if p is not None]
    if len(prompts) != 1:
        raise RequestError("send exactly one of content, prompt and messages", "content")
    # Each of the two servers has a default of its own.
    choices = given.add_special, given.add_special_tokens, given.prompt is not None
    add_special = next(choice for choice in choices if choice is not None)
    options = Options(
        raw=given.messages is None,
        add_special_tokens=add_special,
        continue_final_message=given.continue_final_message,
        template_args=given.chat_template_kwargs,
        tools=given.tools,
    )
    (prompt,), runtime = prompts, service.runtime
    if prompt == "":  # which is no prompt, but is a text
        ids = runtime.codec.encode("", add_special=add_special)
    else:
        ids = runtime.tokenize(prompt, with_defaults(options, service.defaults, prompt))
    answer: Json = {
        "tokens": (_piece(runtime.codec, i) for i in ids) if given.with_pieces else iter(ids),
        "count": len(ids),
        "max_model_len": runtime.context,
        "token_strs": map(runtime.codec.tokenizer.id_to_token, ids)
        if given.return_token_strs
        else None,
    }
    return answered(answer, unknown(given, _LACKING))


def _piece(codec: Codec, token: int) -> Json:
    data = codec.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


def _detokenize(body: Mapping[str, Any], service: Service) -> Call:
    given, runtime = validate(_Detokenize, body, {}), service.runtime
    size = runtime.target.info.vocab_size
    if not all(0 <= token < size for token in given.tokens):
        raise RequestError(f"tokens must be ids from 0 to {size - 1}", "tokens")
    text = runtime.codec.decode(given.tokens, with_special=True)
    return answered({"content": text, "prompt": text}, unknown(given))


APIS = [Api("/tokenize", _tokenize), Api("/detokenize", _detokenize)]
