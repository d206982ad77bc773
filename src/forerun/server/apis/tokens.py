"""/tokenize and /detokenize, with the fields of llama.cpp's server and of vLLM's at once."""

from dataclasses import replace
from typing import ClassVar

from forerun.errors import RequestError
from forerun.server.call import Call
from forerun.server.fields import TEMPLATE_ARGS, Body, Json, Many, named_alike
from forerun.server.protocol import Api, Writer
from forerun.tokenizer.codec import Codec


class _Tokenize(Body):
    spellings: ClassVar = {
        "add_special": "add_special_tokens",
        **named_alike("add_special_tokens", "continue_final_message", "tools"),
        **TEMPLATE_ARGS,
    }
    lacking: ClassVar = {
        "parse_special": (True,),
        "chat_template": (),
        "add_generation_prompt": (True,),
    }

    # llama.cpp's
    content: str | None = None
    with_pieces: bool = False
    # vLLM's
    prompt: str | None = None
    messages: Many[Json] | None = None
    return_token_strs: bool = False


class _Detokenize(Body):
    tokens: Many[int]


def _tokenize(call: Call) -> Writer:
    body, runtime = call.body, call.service.runtime
    if body.get("continue_final_message") is True and body.get("add_generation_prompt") is False:
        del body["add_generation_prompt"]  # which that implies
    # Each of the two servers has a default of its own.
    body.setdefault("add_special_tokens", body.get("add_special", "prompt" in body))
    given, options = call.read(_Tokenize)
    prompts = [p for p in (given.content, given.prompt, given.messages) if p is not None]
    if len(prompts) != 1:
        raise RequestError("send exactly one of content, prompt and messages", "content")
    if prompts[0] == "":  # which is no prompt, but is a text
        ids = runtime.codec.opened([]) if options.add_special_tokens else []
    else:
        ids = call.tokenize(prompts[0], replace(options, raw=given.messages is None))
    names = map(runtime.codec.tokenizer.id_to_token, ids)
    answer: Json = {
        "tokens": (_piece(runtime.codec, i) for i in ids) if given.with_pieces else iter(ids),
        "count": len(ids),
        "max_model_len": runtime.context,
        "token_strs": names if given.return_token_strs else None,
    }
    return Writer(call, answer=answer)


def _piece(codec: Codec, token: int) -> Json:
    data = codec.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


def _detokenize(call: Call) -> Writer:
    (given, _), runtime = call.read(_Detokenize), call.service.runtime
    size = runtime.target.info.vocab_size
    if not all(0 <= token < size for token in given.tokens):
        raise RequestError(f"tokens must be ids from 0 to {size - 1}", "tokens")
    text = runtime.codec.decode(given.tokens, with_special=True)
    return Writer(call, answer={"content": text, "prompt": text})


APIS = [Api("/tokenize", _tokenize), Api("/detokenize", _detokenize)]
