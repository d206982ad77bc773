import copy

import numpy as np
import pytest
import torch

from forerun.backends.interface import Segment, chain
from forerun.backends.torch.loading import wrap_model
from forerun.errors import ForerunError
from tests.backends.torch.zoo import make_model, plain_logits, random_tokens
from tests.cases import slow


def holding(model, tokens):
    cache = model.new_cache()
    model.forward([chain(cache, tokens)])
    cache.commit(range(len(tokens)))
    return cache


def assert_follows(model, cache, module, tokens):
    """The cache holds all but the last of `tokens`."""
    logits = model.forward([chain(cache, tokens[-1:], [0])]).logits
    np.testing.assert_allclose(logits[0], plain_logits(module, tokens)[-1], atol=3e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "trees", "rollback"),
    [
        ("gpt2", True, True),
        ("gemma2", True, True),
        ("bloom", False, True),
        ("falcon", False, True),
        ("mamba", False, False),
        ("qwen3_5_text", False, False),
    ],
)
def test_capabilities_do_not_hang_on_rounding(model_type, trees, rollback, dtype):
    # Small weights, with which a wrong mask moves the logits less than bf16 does.
    model = wrap_model(make_model(model_type, initializer_range=0.02).to(dtype), threads=1)
    assert (model.info.trees, model.info.rollback) == (trees, rollback)
    assert model.info.dtype == {torch.float32: "f32", torch.bfloat16: "bf16"}[dtype]
    assert model.forward([chain(model.new_cache(), [1], [0])]).logits.dtype == np.float32


def test_mamba_in_half_precision_keeps_its_state_across_chunks():
    model = wrap_model(make_model("mamba").bfloat16(), threads=1)
    tokens = random_tokens(12)
    chunked = model.forward([chain(holding(model, tokens[:8]), tokens[8:], [3])]).logits
    cache = holding(model, tokens[:8])
    for token in tokens[8:]:
        stepped = model.forward([chain(cache, [token], [0])]).logits
        cache.commit([0])
    np.testing.assert_array_equal(chunked, stepped)


@pytest.mark.parametrize("model_type", ["openai-gpt", "recurrent_gemma"])
def test_a_model_without_a_cache_that_can_be_handed_in_is_refused(model_type):
    with pytest.raises(ForerunError, match="has no cache, or keeps its state in its layers"):
        wrap_model(make_model(model_type), threads=1)


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_batch_is_one_call_and_only_asked_rows_reach_the_output_layer(model_type):
    module, rows = make_model(model_type), []
    module.lm_head.register_forward_hook(lambda _, args, logits: rows.append(logits.shape[:-1]))
    model = wrap_model(module, threads=1)
    segments = [chain(holding(model, [1] * n), [2] * n, [n - 1]) for n in (3, 9, 5)]
    rows.clear()
    model.forward(segments)
    assert rows == [(1, 3)]


def test_the_past_is_rarely_copied():
    model = wrap_model(make_model("llama"), threads=1)
    cache, homes = model.new_cache(), []
    for _ in range(100):
        model.forward([Segment(cache, [1, 2], [-1, -1], [])])
        cache.commit([1])
        homes.append(cache._buffers[0, 0])
    assert len({id(buffer) for buffer in homes}) == 2


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", *slow("bloom", "mamba")])
@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (torch.OutOfMemoryError("CUDA"), ForerunError),
        (RuntimeError("MPS backend out of memory"), ForerunError),
        (RuntimeError("something else"), RuntimeError),
    ],
)
def test_a_pass_that_fails_at_its_end_changes_no_cache(model_type, error, raised):
    module, armed = make_model(model_type), []

    def fail_on_nines(_module, _args, inputs, _output):
        if armed and (inputs["input_ids"] == 9).any():
            raise error

    module.register_forward_hook(fail_on_nines, with_kwargs=True)
    model = wrap_model(module, threads=1)
    one, two = holding(model, [1, 2, 3]), holding(model, [4, 5])
    armed.append(True)
    with pytest.raises(raised, match=r"ran out of memory|something else") as caught:
        model.forward([chain(one, [8, 8], [1]), chain(two, [9] * 70, [0])])
    assert caught.value.__context__ is None  # or its frames would hold on to the device's memory
    assert_follows(model, one, module, [1, 2, 3, 6])
    assert_follows(model, two, module, [4, 5, 6])


def test_large_layers_take_the_fast_path_to_the_same_logits():
    module = make_model(
        "llama", hidden_size=512, intermediate_size=512, mlp_bias=True, initializer_range=0.02
    )
    torch.nn.init.normal_(module.model.layers[0].mlp.up_proj.bias)
    model, tokens = wrap_model(module, threads=1), random_tokens(5)
    assert_follows(model, holding(model, tokens[:-1]), module, tokens)
    assert type(module.model.layers[0].mlp.up_proj) is torch.nn.Linear


def test_longrope_is_held_to_the_context_in_which_its_frequencies_are_fixed():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    module = make_model("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    model, tokens = wrap_model(module, threads=1), random_tokens(32)
    assert model.info.context == 32
    assert_follows(model, holding(model, tokens[:-1]), module, tokens)


def test_layers_that_return_tuples_can_be_skipped():
    module = make_model("bloom")
    model = wrap_model(module, threads=1).without_layers({0})
    reference = copy.deepcopy(module)
    del reference.transformer.h[0]
    assert_follows(model, holding(model, [1, 2, 3]), reference, [1, 2, 3, 4])


def test_a_recurrent_model_refuses_to_skip_layers():
    with pytest.raises(ForerunError, match="use another draft"):
        wrap_model(make_model("mamba"), threads=1).without_layers({0})
