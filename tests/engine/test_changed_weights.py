"""Weights that change under a running engine give no wrong reply."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from tests.server.harness import CHAT, HELLO, serve
from tests.tiny import make_family


def overwrite(folder, family):
    other = make_family(folder.with_name("other"), family, seed=1)
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")


@pytest.mark.slow
def test_a_server_whose_table_is_overwritten_is_unhealthy(tmp_path):
    folder = make_family(tmp_path / "model", "gemma4_text")
    with serve(tmp_path, folder) as server:
        assert server.text() and server.fetch("GET", "/health")[0] == 200
        overwrite(folder, "gemma4_text")
        for status, _, body in (
            server.fetch("GET", "/health"),
            server.fetch("POST", CHAT, {"messages": HELLO}),
        ):
            assert status == 503 and b"model.safetensors was overwritten" in body


@pytest.mark.parametrize(("family", "backend"), [("gemma4_text", "native"), ("llama", "torch")])
def test_a_file_in_use_may_be_moved_but_not_overwritten(tmp_path, family, backend):
    folder = make_family(tmp_path / "model", family)
    with forerun.load(folder, backend=backend, threads=1) as engine:
        before = engine.generate("Hi", max_tokens=8).text
        folder = folder.rename(tmp_path / "moved")
        assert engine.generate("Hi", max_tokens=8).text == before
        overwrite(folder, family)
        with pytest.raises(forerun.ForerunError, match="overwritten"):
            engine.generate("Hi", max_tokens=8)


def test_a_held_model_that_is_trained_reuses_no_older_prefix(tiny_target):
    module = AutoModelForCausalLM.from_pretrained(tiny_target)
    with forerun.load(module, AutoTokenizer.from_pretrained(tiny_target), threads=1) as engine:
        cached = [engine.generate("Hi", max_tokens=1).stats.cached_tokens for _ in range(2)]
        with torch.no_grad():
            module.model.layers[0].self_attn.k_proj.weight.mul_(2)
        cached += [engine.generate("Hi", max_tokens=1).stats.cached_tokens for _ in range(2)]
    assert list(map(bool, cached)) == [False, True, False, True]
