"""What Forerun takes from a model's generation_config.json or GGUF header, and what it leaves."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from forerun.errors import ForerunError, RequestError
from forerun.sampling.params import SamplingParams

_USED = ("top_k", "top_p", "min_p", "repetition_penalty")
# The other keys that change what transformers writes, each with the value at which it does not.
_UNUSED: Mapping[str, object] = MappingProxyType(
    dict.fromkeys(("max_new_tokens", "max_time", "min_length", "min_new_tokens"), 0)
    | dict.fromkeys(("stop_strings", "bad_words_ids", "force_words_ids", "constraints"))
    | dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "sequence_bias"))
    | dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"))
    | dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"))
    | dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0)
    | dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "token_healing"), 0)
    | dict.fromkeys(("typical_p", "top_h", "guidance_scale", "encoder_repetition_penalty"), 1)
    | dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1)
    | {"max_length": 20}  # the old default, which many files spell out
    | dict.fromkeys(("presence_penalty", "frequency_penalty"), 0)  # other engines read these
    | dict.fromkeys(("mirostat", "xtc_probability", "penalty_last_n", "sequence"), 0)  # llama.cpp
)


def sampling_defaults(config: Mapping[str, Any]) -> SamplingParams:
    """Only the keys that are present count, and the temperature only with `do_sample`."""
    values = {name: config[name] for name in _USED if config.get(name) is not None}
    if config.get("do_sample"):
        values["temperature"] = 1.0 if config.get("temperature") is None else config["temperature"]
    try:
        return SamplingParams(**values)
    except RequestError as error:
        raise ForerunError(f"In the model's generation config, {error}") from None


def unused_keys(config: Mapping[str, Any], context: int) -> list[str]:
    keys = [key for key, off in _UNUSED.items() if config.get(key) not in (None, [], {}, off)]
    for key in {"max_length", "max_new_tokens"}.intersection(keys):
        if isinstance(config[key], int) and config[key] >= context:  # the context ends it first
            keys.remove(key)
    return keys
