"""From a prompt and options to a checked request."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from forerun.engine.request import Options, Prompt, Request
from forerun.errors import ContextError, ForerunError, RequestError
from forerun.sampling.grammar import compile_format
from forerun.sampling.params import SamplingParams, check_whole, is_whole
from forerun.text.codec import Codec

MAX_LOGPROBS = 100
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
_CHARACTERS_PER_TOKEN = 128  # no text is denser, so a longer one is refused without tokenising it
_FROM_CONFIG = ("top_k", "top_p", "min_p", "repetition_penalty")


class Preparer:
    def __init__(
        self,
        codec: Codec,
        vocab_size: int,
        context: int,
        generation_config: Mapping[str, Any],
        eos_ids: frozenset[int],
    ) -> None:
        self._codec = codec
        self._vocab_size = vocab_size
        self._context = context
        self._defaults = sampling_defaults(generation_config)
        self._eos_ids = eos_ids

    def prepare(self, prompt: Prompt, options: Options) -> Request:
        sampling = self._sampling(options)
        stop = _stops(options.stop)
        if options.max_tokens is not None:
            check_whole("max_tokens", options.max_tokens, 1)
        if options.logprobs is not None and not isinstance(options.logprobs, bool):
            check_whole("logprobs", options.logprobs, 0, MAX_LOGPROBS)
        logprobs = options.logprobs
        if isinstance(logprobs, bool):
            logprobs = 0 if logprobs else None

        ids, templated = self._encode(prompt, options)
        if len(ids) >= self._context:
            raise self._too_long(f"{len(ids)} tokens")
        self._check_ids(ids, "prompt")
        grammar = None
        if options.response_format is not None:
            tokenizer, size = self._codec.tokenizer, self._vocab_size
            grammar = compile_format(options.response_format, tokenizer, size, self._eos_ids)
        return Request(
            prompt_ids=tuple(ids),
            max_tokens=min(int(options.max_tokens or self._context), self._context - len(ids)),
            sampling=sampling,
            eos_ids=self._eos_ids,
            stop=stop,
            logprobs=logprobs,
            prediction_ids=self._prediction(options.prediction),
            grammar=grammar,
            continues_text=not templated,
        )

    def _sampling(self, options: Options) -> SamplingParams:
        given = {field.name: getattr(options, field.name) for field in fields(SamplingParams)}
        params = replace(self._defaults, **{k: v for k, v in given.items() if v is not None})
        self._check_ids(list(params.logit_bias), "logit_bias")
        return params

    def _encode(self, prompt: Any, options: Options) -> tuple[list[int], bool]:
        """The prompt's ids, and whether it went through the chat template."""
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise RequestError(
                f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.40}",
                "prompt",
            )
        if not prompt:
            raise RequestError("The prompt is empty. Give some text to answer.", "prompt")
        if (size := _characters(prompt)) > _CHARACTERS_PER_TOKEN * self._context:
            raise self._too_long(f"{size} characters")
        if isinstance(prompt, str) and self._codec.has_template and not options.raw:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str) or is_whole(prompt[0]):
            return self._encode_raw(prompt, options), False
        if options.raw:
            raise RequestError("raw completes text, not messages. Pass a string.", "raw")
        if options.system is not None:
            if isinstance(prompt[0], Mapping) and prompt[0].get("role") in ("system", "developer"):
                raise RequestError("The messages have a system prompt. Leave out system.", "system")
            prompt = [{"role": "system", "content": options.system}, *prompt]
        if not isinstance(options.template_args, Mapping | None):
            raise RequestError("template_args must map names to values.", "template_args")
        return self._codec.encode_chat(prompt, options.template_args or {}), True

    def _encode_raw(self, prompt: str | Sequence[int], options: Options) -> list[int]:
        for name in ("system", "template_args"):
            if getattr(options, name):
                raise RequestError(
                    f"{name} needs a chat template, and this prompt is completed without one. "
                    "Put it into the prompt's text.",
                    name,
                )
        if isinstance(prompt, str):
            return self._codec.encode(prompt, add_special=True)
        if not all(map(is_whole, prompt)):
            raise RequestError("A list of token ids must hold whole numbers only.", "prompt")
        return [int(token) for token in prompt]

    def _prediction(self, text: str | None) -> tuple[int, ...]:
        if not isinstance(text, str | None):
            raise RequestError(f"prediction must be text, not {text!r:.40}", "prediction")
        if not text:
            return ()
        # No reply outgrows the context, so a guide to it need not either.
        ids = self._codec.encode(text[: 32 * self._context], add_special=False)
        return tuple(token for token in ids if token < self._vocab_size)

    def _check_ids(self, ids: Sequence[int], name: str) -> None:
        if name == "prompt" and not ids:
            raise RequestError("The prompt has no tokens. Give some text to answer.", name)
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(
                f"{name} has the token id {wrong}, but the model's ids are 0 to "
                f"{self._vocab_size - 1}.",
                name,
            )

    def _too_long(self, size: str) -> ContextError:
        return ContextError(
            f"The prompt has {size}, and the context of {self._context} tokens must hold the "
            "reply too. Shorten the prompt.",
            "prompt",
        )


def sampling_defaults(config: Mapping[str, Any]) -> SamplingParams:
    """Only the keys that are present count, and the temperature only with `do_sample`."""
    values = {name: config[name] for name in _FROM_CONFIG if config.get(name) is not None}
    if config.get("do_sample"):
        values["temperature"] = 1.0 if config.get("temperature") is None else config["temperature"]
    try:
        return SamplingParams(**values)
    except RequestError as error:
        raise ForerunError(f"In the model's generation_config.json, {error}") from None


def _stops(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple | set) or not all(isinstance(s, str) for s in stops):
        raise RequestError("stop must be a string or a list of strings.", "stop")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise RequestError(
            f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.", "stop"
        )
    return tuple(text for text in stops if text)


def _characters(prompt: str | Sequence[Any]) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    contents = (message.get("content") for message in prompt if isinstance(message, Mapping))
    return sum(len(content) for content in contents if isinstance(content, str))
