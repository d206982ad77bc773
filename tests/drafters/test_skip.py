import logging

import pytest
from safetensors.numpy import load_file

import forerun
from tests.cases import slow_after
from tests.tiny import make_checkpoint, save_tensors
from tests.vocabularies import whole_words


@pytest.mark.parametrize(
    ("backend", "idle"), slow_after(1, [("native", (0, 3)), ("torch", (2, 5))])
)
def test_skip_leaves_out_the_layers_that_change_least(tmp_path, caplog, backend, idle):
    path = make_checkpoint(tmp_path, num_hidden_layers=6) / "model.safetensors"
    tensors = load_file(path)
    for layer in idle:
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.{layer}.{name}.weight"] *= 1e-4
    save_tensors(path, tensors)
    settings = {"draft": "skip", "gamma": 3, "backend": backend, "threads": 1}
    with caplog.at_level(logging.INFO, "forerun"), forerun.load(tmp_path, **settings) as engine:
        stats = engine.generate("Hello", max_tokens=41).stats
    assert f"chose skip:{idle[0]},{idle[1]}." in caplog.text
    assert stats.accepted == stats.drafted == 30


def test_it_needs_no_tokenizer_that_can_spell_its_sample(tmp_path):
    folder = make_checkpoint(tmp_path, tokenizer=whole_words(), max_position_embeddings=16)
    with forerun.load(folder, draft="skip", gamma=2, threads=1) as engine:
        assert engine.generate([1], max_tokens=6).stats.drafted > 0
