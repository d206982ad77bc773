import json
import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

from forerun.backends.interface import chain
from forerun.backends.torch.device import using_threads
from forerun.backends.torch.loading import load_tokenizer, wrap_model
from forerun.checkpoint.source import open_checkpoint
from forerun.errors import ForerunError
from tests.backends.torch.zoo import make_model, plain_logits
from tests.native import open_model
from tests.tiny import byte_tokenizer, edit_json, make_checkpoint, write_json

TOKENS = [5, 6, 7, 8]


def load(folder, **changes):
    return open_model(folder, backend="torch", threads=1, **changes)


def logits_of(model):
    return model.forward([chain(model.new_cache(), TOKENS, range(len(TOKENS)))]).logits


def assert_refused(words, call, *args, **options):
    with pytest.raises(ForerunError, match=words) as caught:
        call(*args, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("asked", "got"), [("auto", "bf16"), ("f32", "f32"), ("f16", "f16")])
def test_the_dtype_is_the_checkpoints_own_unless_chosen(tmp_path, capfd, asked, got):
    info = load(make_checkpoint(tmp_path, dtype="bf16"), dtype=asked).info
    assert (info.dtype, info.runs_on, info.trees) == (got, "cpu, 1 thread", True)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "q8"}, "q8 needs the native back end"),
        ({"dtype": "q4"}, "q4 needs the native back end"),
        ({"device": "gpu"}, "'gpu' is not a device"),
        ({"device": "cuda:99"}, "no cuda"),
        ({"device": "meta"}, "no meta device"),
    ],
)
def test_bad_options_are_refused(tiny_target, options, words):
    assert_refused(words, load, tiny_target, **options)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
        ({"intermediate_size": 96}, r"down_proj\.weight with the shape \(64, 128\)"),
        ({"model_type": "unheard_of"}, "no causal language model of the type 'unheard_of'"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"hidden_act": "unheard_of"}, "cannot load .*unheard_of"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, words):
    edit_json(make_checkpoint(tmp_path) / "config.json", **changes)
    assert_refused(words, load, tmp_path)


def test_unused_tensors_earn_a_warning(tmp_path, caplog):
    edit_json(make_checkpoint(tmp_path) / "config.json", num_hidden_layers=1)
    assert load(tmp_path).info.num_layers == 1
    assert "does not use, such as 'model.layers.1." in caplog.text


def test_pickled_weights_are_not_loaded(tmp_path):
    module = make_model("gpt2")
    module.config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    assert_refused("pickle", load, tmp_path)


def test_a_config_cannot_choose_the_attention_kernel(tmp_path):
    make_checkpoint(tmp_path, attn_implementation="flash_attention_2")
    assert load(tmp_path).info.trees


REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted(tmp_path, tiny_target, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, marker = make_checkpoint(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", auto_map=classes)
    load(folder)  # a known type runs on transformers' own code
    edit_json(folder / "config.json", model_type="own")
    assert_refused("--trust-remote-code", load, folder)
    assert not marker.exists()
    trusted = load(folder, trust_remote_code=True)
    assert marker.exists()
    np.testing.assert_array_equal(logits_of(trusted), logits_of(load(tiny_target)))


def test_a_tokenizer_is_built_from_older_files(tmp_path):
    make_model("gpt2").config.save_pretrained(tmp_path)
    assert_refused("no tokenizer.json", load_tokenizer, open_checkpoint(tmp_path), False)
    write_json(tmp_path / "vocab.json", byte_tokenizer().get_vocab())
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    assert load_tokenizer(open_checkpoint(tmp_path), False).encode("a b") == [97, 32, 98]


def describe(module):
    parts = [
        (name, type(part), part.training, sorted(vars(part)), len(part._forward_pre_hooks))
        for name, part in module.named_modules()
    ]
    weights = [
        (w.requires_grad, w.dtype, w.tolist()) for w in module.state_dict(keep_vars=True).values()
    ]
    return parts, weights, module.config.to_dict(), module.config._attn_implementation


@pytest.mark.parametrize("model_type", ["gpt2", "rwkv"])  # dropout; weights rescaled in place
@using_threads(1)
def test_a_held_model_is_left_as_it_was_even_in_training_mode(model_type):
    module = make_model(model_type).train()
    before = describe(module)
    with using_threads(2):
        logits = logits_of(wrap_model(module, threads=1))
        assert (describe(module), torch.get_num_threads()) == (before, 2)
    np.testing.assert_allclose(logits, plain_logits(module.eval(), TOKENS), atol=3e-4)
    ids = torch.tensor([TOKENS])
    module.train()(ids, labels=ids).loss.backward()


def test_a_held_models_weights_are_shared():
    module = make_model("llama")
    model = wrap_model(torch.compile(module, backend="eager"), threads=1)
    before = logits_of(model)
    module.lm_head.weight.data *= 2
    np.testing.assert_allclose(logits_of(model), 2 * before, atol=1e-5)


def test_a_lora_adapter_is_applied_and_left_unmerged():
    without = plain_logits(make_model("llama"), TOKENS)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5)
    module = peft.get_peft_model(make_model("llama"), config).train()
    before = describe(module)
    model = wrap_model(module, threads=1)
    logits = logits_of(model)
    assert model.info.trees
    assert describe(module) == before
    np.testing.assert_allclose(logits, plain_logits(module.eval(), TOKENS), atol=3e-4)
    assert np.abs(logits - without).max() > 0.1


def test_a_model_with_layers_offloaded_by_accelerate_works(tiny_target, tmp_path):
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "disk"}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    module = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_target, device_map=places, offload_folder=tmp_path
    )
    model = wrap_model(module, threads=1)
    assert model.info.trees
    np.testing.assert_allclose(logits_of(model), plain_logits(module, TOKENS), atol=3e-4)


def test_what_is_not_a_causal_model_is_refused():
    assert_refused("not Linear", wrap_model, torch.nn.Linear(1, 1), threads=1)
    assert_refused("AutoModelForCausalLM", wrap_model, make_model("llama").model, threads=1)
    assert_refused("not a causal", wrap_model, make_model("roformer", is_decoder=False), threads=1)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned = peft.get_peft_model(make_model("llama"), config)
    assert_refused("PromptTuningConfig", wrap_model, tuned, threads=1)


def run_python(code, *args):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=env)


NATIVE_RUN = """
import json, sys
import forerun
from forerun.cli.main import run

target, draft = sys.argv[1:]
with forerun.load(target, draft=[draft, "lookup"], gamma=3, threads=1) as engine:
    assert engine.generate("Hello", max_tokens=12).stats.drafted
assert not run(["generate", "Hello", "--model", target, "--max-tokens", "4", "--threads", "1"])
print("\\n" + json.dumps([name for name in ("torch", "transformers") if name in sys.modules]))
"""


def test_nothing_imports_torch_on_the_native_path(tiny_target, tiny_draft):
    result = run_python(NATIVE_RUN, tiny_target, tiny_draft)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == []


WITHOUT_EXTRA = """
import sys
sys.modules.update(torch=None, transformers=None, accelerate=None)  # importing them now fails
from forerun.cli.main import run

flags = ["generate", "Hello", "--model", sys.argv[1], "--max-tokens", "4", "--threads", "1"]
assert not run(flags)
print("native is done", file=sys.stderr)
sys.exit(run([*flags, "--backend", "torch"]))
"""


def test_without_the_extra_native_works_and_torch_says_what_to_install(tiny_target):
    result = run_python(WITHOUT_EXTRA, tiny_target)
    assert result.returncode == 1
    [line] = result.stderr.split("native is done\n")[1].splitlines()
    assert 'pip install ".[torch]"' in line
