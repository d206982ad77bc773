"""Which back end `auto` takes, and that both reach equally far."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from forerun import _kernels
from forerun.backends.select import choose_backend
from forerun.checkpoint.source import open_checkpoint
from forerun.settings import Settings
from tests.native import instruction_set, open_model, random_tokens
from tests.tiny import FAMILIES, make_checkpoint, make_family
from tests.tiny_gguf import convert, make_original

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
    ],
)
def test_what_a_spec_cannot_express_goes_to_torch_or_is_refused_by_its_key(tmp_path, config, key):
    folder = make_checkpoint(tmp_path, **config)
    assert open_model(folder).info.backend == "torch"
    for settings in ({"backend": "native"}, {"dtype": "q8"}):
        with pytest.raises(forerun.ForerunError, match=key):
            forerun.load(folder, **settings)


def test_a_checkpoints_own_code_runs_if_trusted(tmp_path):
    make_family(tmp_path, "granite", auto_map={"AutoModelForCausalLM": "modeling.Own"})
    choose = partial(choose_backend, open_checkpoint(tmp_path))
    trusting = Settings(trust_remote_code=True)
    assert choose(Settings(), "auto") == "native"
    assert choose(trusting, "auto") == "torch"
    with pytest.raises(forerun.ForerunError, match="auto_map"):
        choose(trusting, "q8")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_such_a_model_can_draft_too(tmp_path, tiny_target, backend):
    draft = make_checkpoint(tmp_path, hidden_act="gelu")
    with forerun.load(tiny_target, draft=draft, gamma=2, backend=backend, threads=1) as engine:
        assert engine.generate("a", max_tokens=20).stats.accepted > 0


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("config", "default", "most"),
    [
        ({"rope_scaling": YARN}, 512, 512),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 128, 256),
        ({"model_type": "gemma3_text"}, 128, 1024),
        ({"model_type": "phi3", "original_max_position_embeddings": 64}, 64, 128),
    ],
)
def test_both_back_ends_have_one_rule_for_the_context(tmp_path, backend, config, default, most):
    config = {"max_position_embeddings": 128, **config}
    folder = make_family(tmp_path, config.pop("model_type", "llama"), **config)
    settings = {"backend": backend, "draft": "none", "threads": 1}
    for context, length in ((None, default), (most, most)):
        with forerun.load(folder, context=context, **settings) as engine:
            assert len(engine.generate([1] * (length - 5)).token_ids) == 5
    with pytest.raises(forerun.ForerunError, match=f"context of {most} tokens"):
        forerun.load(folder, context=most + 1, **settings)


def test_the_environment_can_name_the_kernels(tiny_target, monkeypatch):
    with instruction_set(_kernels.instruction_set()):  # which puts the usual ones back
        monkeypatch.setenv("FORERUN_KERNELS", "portable")
        assert open_model(tiny_target).info.runs_on.startswith("portable kernels")
        monkeypatch.setenv("FORERUN_KERNELS", "sse2")
        with pytest.raises(forerun.ForerunError, match=r"is 'sse2', but .* runs .*portable"):
            open_model(tiny_target)


@pytest.mark.parametrize("form", ["native", "torch", "gguf", "held"])
@pytest.mark.parametrize(("context", "length"), [(None, 40), (128, 100)])
def test_longrope_has_the_factors_that_transformers_uses_at_that_length(
    tmp_path, form, context, length
):
    rope = FAMILIES["phi3"]["rope_scaling"] | {"original_max_position_embeddings": 64}
    sizes = {"max_position_embeddings": 128, "original_max_position_embeddings": 64}
    folder = make_original(tmp_path, "phi3", rope_scaling=rope, **sizes)
    module, tokens = AutoModelForCausalLM.from_pretrained(folder), random_tokens(length)
    source = {
        "native": {"model": folder},
        "torch": {"model": folder, "backend": "torch"},
        "gguf": {"model": convert(folder, tmp_path / "m.gguf")},
        "held": {"model": module, "tokenizer": AutoTokenizer.from_pretrained(folder)},
    }[form]
    with forerun.load(**source, context=context, draft="none", threads=1) as engine:
        engine.generate(tokens[:30], max_tokens=1)  # whose cached keys must serve the rest
        (first,) = engine.generate(tokens, max_tokens=1, logprobs=0).logprobs
    with torch.no_grad():
        expected = module(torch.tensor([tokens])).logits[0, -1].log_softmax(0).max().item()
    assert first.logprob == pytest.approx(expected, abs=1e-4)
