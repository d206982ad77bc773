"""A model's generation config gives the reply that transformers would, or a refusal."""

from inspect import getsource

import pytest
import torch
import transformers

import forerun
from forerun.requests.generation_config import GenerationConfig
from tests.drafting import Oracle, assert_all_origins, finish
from tests.tiny import make_checkpoint

PROMPT = list(b"Once upon a time")


def generate(folder, **options):
    with forerun.load(folder, draft="none", threads=1) as engine:
        return engine.generate(PROMPT, **options)


@pytest.fixture(scope="module")
def usual(tiny_target):
    return generate(tiny_target, max_tokens=120).token_ids


@pytest.mark.parametrize(
    "make",
    [
        lambda ids: {"suppress_tokens": ids[:4]},
        lambda ids: {"begin_suppress_tokens": ids[:4]},
        lambda ids: {"bad_words_ids": [ids[3:5], [ids[9]], [PROMPT[-1], ids[0]]]},
        lambda ids: {"sequence_bias": [[ids[2:4], -9.0], [[65], 3.0]]},
        lambda ids: {"no_repeat_ngram_size": 1},
        lambda ids: {"no_repeat_ngram_size": 2},
        lambda ids: {"eos_token_id": ids[2], "min_new_tokens": 30},
        lambda ids: {"eos_token_id": ids[2], "min_length": 46},
        lambda ids: {"max_new_tokens": 37},
        lambda ids: {"max_new_tokens": None, "max_length": 57},
    ],
)
@pytest.mark.slow
def test_each_key_gives_the_tokens_of_transformers(tmp_path, caplog, usual, make):
    folder = make_checkpoint(tmp_path, generation_config={"max_new_tokens": 120, **make(usual)})
    reply = generate(folder)
    assert not caplog.text
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = module.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    assert reply.token_ids == expected != usual
    with forerun.load(folder, draft=Oracle(reply, 0.2), gamma=3, threads=1) as engine:
        event = finish(engine, PROMPT)
    assert event.reply.token_ids == expected
    assert_all_origins(event)


def test_a_request_goes_before_the_models_stops_and_length(tmp_path, usual):
    text = bytes(usual[:40]).decode()
    stop = text[10:13]
    folder = make_checkpoint(
        tmp_path, generation_config={"stop_strings": [stop], "max_new_tokens": 20}
    )
    assert generate(folder).text == text.partition(stop)[0]
    assert generate(folder, stop=[]).text == text[:20]
    assert generate(folder, stop=[], max_tokens=40).text == text


@pytest.mark.parametrize("config", [{"num_beams": 4}, {"typical_p": 0.5, "do_sample": True}])
def test_a_way_of_decoding_that_is_lacking_is_refused_until_another_is_chosen(
    tmp_path, usual, config
):
    folder = make_checkpoint(tmp_path, generation_config=config)
    with pytest.raises(forerun.ForerunError, match=f"sets {next(iter(config))}, .* a temperature"):
        generate(folder)
    assert generate(folder, temperature=0, max_tokens=120).token_ids == usual


@pytest.mark.parametrize(
    "key", ["suppress_tokens", "bad_words_ids", "max_new_tokens", "sequence_bias"]
)
@pytest.mark.parametrize("value", ["x", -2, [[-1]]])
def test_a_malformed_value_is_named(key, value):
    with pytest.raises(forerun.ForerunError, match=f"generation config, .*{key}"):
        GenerationConfig({key: value}, 9)


def test_each_logits_processor_of_transformers_is_applied_or_refused():
    source = getsource(transformers.GenerationMixin._get_logits_processor)
    keys = {
        k for k in transformers.GenerationConfig().to_dict() if f"generation_config.{k}" in source
    }
    applied = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
    applied |= {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"}
    applied |= {"no_repeat_ngram_size", "min_length", "min_new_tokens", "max_length"}
    # The last two act on a prompt of one token, and on a reply that the limit is cutting.
    harmless = {"renormalize_logits", "remove_invalid_values", "use_cache", "num_return_sequences"}
    harmless |= {"forced_bos_token_id", "forced_eos_token_id"}
    others = keys - applied - harmless
    assert (
        others
        and set(GenerationConfig(dict.fromkeys(others, 7) | {"do_sample": True}, 9).lacking)
        == others
    )
    defaults = transformers.GenerationConfig._get_default_generation_params()
    assert not GenerationConfig(defaults, 9).lacking
