"""The family that docs/architecture.md adds as an example. It alone caps attention scores."""

import runpy

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from forerun import _kernels
from forerun.models import describe, families
from tests.backends.torch.zoo import make_model, plain_logits, save_model
from tests.native import assert_same_bits, instruction_set, open_model, random_tokens, score
from tests.test_docs import ROOT, blocks


def test_one_file_puts_a_family_on_the_native_back_end(tmp_path, monkeypatch):
    (example,) = (b for b in blocks(ROOT / "docs/architecture.md") if b.directive == "file")
    (tmp_path / example.argument).write_text(example.code)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(describe, "FAMILIES", runpy.run_path(describe.__file__)["FAMILIES"])

    module = make_model("gemma2", query_pre_attn_scalar=8, final_logit_softcapping=4.0)
    for name, parameter in module.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    folder, tokens = save_model(module, tmp_path / "model"), random_tokens(100)
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model = open_model(folder)
    assert model.info.backend == "native"
    logits = score(model, tokens, 37)
    np.testing.assert_allclose(logits, plain_logits(reference, tokens), rtol=0, atol=1e-4)
    for name in _kernels.instruction_sets():
        with instruction_set(name):
            assert_same_bits(score(model, tokens, 1), logits)
