"""The whole engine over the torch back end, against transformers' own `generate`."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from forerun.checkpoint.source import open_checkpoint
from tests.backends.torch.zoo import (
    WINDOW,
    greedy,
    make_model,
    make_tokenizer,
    random_tokens,
    save_model,
)
from tests.cases import slow

PROMPT = random_tokens(5)
LENGTH = 3 * WINDOW


class Scripted:
    """Guesses a known reply, and spoils each guess with a given probability."""

    def __init__(self, reply, error_rate):
        self.text, self.error_rate, self.rng = PROMPT + reply, error_rate, random.Random(1)

    def propose(self, token_ids, max_tokens):
        right = self.text[len(token_ids) :][:max_tokens]
        return [(t + 1) % 256 if self.rng.random() < self.error_rate else t for t in right]


def load(module, **options):
    return forerun.load(module, tokenizer=make_tokenizer(), threads=1, **options)


@pytest.mark.parametrize(
    "model_type", ["gemma2", "bloom", *slow("gemma3_text", "phi", "gpt_neox", "mixtral")]
)
def test_right_wrong_and_random_drafters_give_transformers_reply(model_type):
    module = make_model(model_type)
    expected = greedy(module, PROMPT, LENGTH)
    assert len(set(expected)) > 4
    stats = []
    for error_rate in (0, 1, 0.4):
        with load(module, draft=Scripted(expected, error_rate), gamma=3) as engine:
            reply = engine.generate(PROMPT, max_tokens=LENGTH)
        assert reply.token_ids == expected
        stats.append(reply.stats)
    right, wrong, mixed = stats
    assert right.accepted == right.drafted > 0
    assert wrong.accepted == 0 < wrong.drafted
    assert 0 < mixed.accepted < mixed.drafted


@pytest.mark.parametrize("model_type", ["gemma3_text", "bloom"])
def test_a_model_drafting_for_itself_is_always_accepted(model_type, tmp_path):
    module = make_model(model_type)
    folder = save_model(module, tmp_path)
    with forerun.load(folder, draft=folder, draft_dtype="f32", gamma=4, threads=1) as engine:
        reply = engine.generate(PROMPT, max_tokens=60)
    assert reply.token_ids == greedy(module, PROMPT, 60)
    assert reply.stats.accepted == reply.stats.drafted > 40


@pytest.mark.parametrize("draft", ["auto", *slow("lookup"), "skip:1"])
@pytest.mark.parametrize("model_type", ["gemma3_text", "bloom"])
def test_concurrent_requests_each_get_their_own_reply(model_type, draft):
    module = make_model(model_type)
    prompts = [random_tokens(size, seed=size) * 2 for size in (2, 15, 6)]
    with load(module, draft=draft, gamma="auto" if draft == "auto" else 3) as engine:
        replies = dict(engine.generate_many(prompts, max_tokens=12))
    for index, prompt in enumerate(prompts):
        assert replies[index].token_ids == greedy(module, prompt, 12)


@pytest.mark.parametrize("model_type", ["mamba", "qwen3_5_text"])
@pytest.mark.slow
def test_recurrent_models_decode_plainly_and_say_so(model_type, caplog):
    module = make_model(model_type, max_position_embeddings=1024)
    long = random_tokens(530)  # more than one prompt chunk
    with caplog.at_level("INFO", "forerun"), load(module, draft="lookup", gamma=3) as engine:
        assert "plain" in caplog.text
        for prompt in (PROMPT * 3, PROMPT * 4, long):  # the second shares a prefix
            reply = engine.generate(prompt, max_tokens=6)
            assert reply.token_ids == greedy(module, prompt, 6)
            assert reply.stats.drafted == 0


@pytest.mark.parametrize(("backend", "model_type"), [("native", "gpt2"), ("torch", "llama")])
def test_target_and_draft_may_be_on_different_back_ends(backend, model_type, tiny_target, tmp_path):
    draft = save_model(make_model(model_type), tmp_path)
    with forerun.load(tiny_target, backend=backend, draft=draft, gamma=2, threads=1) as engine:
        reply = engine.generate(PROMPT, max_tokens=12)
        backends = {engine._runtime.target.info.backend}
        backends |= {drafter.model.info.backend for drafter in engine._runtime.drafters}
    assert backends == {"native", "torch"}
    assert reply.token_ids == greedy(AutoModelForCausalLM.from_pretrained(tiny_target), PROMPT, 12)
    assert reply.stats.drafted > 0


def test_running_out_of_memory_fails_one_request_only():
    module = make_model("llama")

    def run_out(_module, args):
        if (args[0] == 0).sum() >= 8:
            raise torch.OutOfMemoryError("CUDA out of memory")

    module.model.embed_tokens.register_forward_pre_hook(run_out)
    with load(module, draft="none") as engine:
        replies = dict(engine.generate_many([PROMPT, [0] * 8, PROMPT[1:]], max_tokens=8))
        assert engine.generate(PROMPT, max_tokens=8).token_ids == replies[0].token_ids
    assert isinstance(replies[1], forerun.ForerunError)
    assert "memory" in str(replies[1]).lower()
    assert replies[0].token_ids == greedy(module, PROMPT, 8)
    assert replies[2].token_ids == greedy(module, PROMPT[1:], 8)


def test_a_prefix_that_there_is_no_room_to_copy_is_read_again(monkeypatch):
    module, prompt = make_model("llama"), random_tokens(70)

    def run_out(_cache, _length):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with load(module, draft="none") as engine:
        engine.generate(prompt, max_tokens=4)
        warm = engine.generate(prompt, max_tokens=4)
        monkeypatch.setattr("forerun.backends.torch.cache.TorchCache._copy", run_out)
        cold = engine.generate(prompt, max_tokens=4)
    assert cold.stats.cached_tokens == 0 < warm.stats.cached_tokens
    assert cold.token_ids == warm.token_ids == greedy(module, prompt, 4)


def check_real_reply(engine, module):
    reply = engine.generate("The old lighthouse keeper said that", max_tokens=16)
    assert engine._runtime.target.info.backend == "torch"
    assert reply.token_ids == greedy(module, reply.prompt_token_ids, 16)
    assert 0 < reply.stats.accepted < reply.stats.drafted


@pytest.mark.slow
def test_gpt2_drafted_by_distilgpt2_gives_transformers_reply():
    name = "openai-community/gpt2"
    with forerun.load(name, draft="distilbert/distilgpt2", gamma=3, threads=1) as engine:
        check_real_reply(engine, AutoModelForCausalLM.from_pretrained(open_checkpoint(name).folder))


@pytest.mark.slow
def test_smollm2_360m_drafted_by_135m_gives_transformers_reply(small_model):
    folder = (
        open_checkpoint("HuggingFaceTB/SmolLM2-360M-Instruct").fetch("model.safetensors").parent
    )
    module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with forerun.load(module, tokenizer=tokenizer, draft=small_model, gamma=3, threads=1) as engine:
        check_real_reply(engine, module)
