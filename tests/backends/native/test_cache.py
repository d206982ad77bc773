"""Caches that forget: how far they go back, and what they hold."""

import psutil
import pytest

from forerun.backends.interface import Segment, chain
from forerun.backends.prefill import prefill
from tests.native import assert_same_bits, open_model, random_tokens, score
from tests.tiny import make_family

TOKENS = random_tokens(400)
RECURRENT, SLIDING = ["qwen3_5_text", "lfm2"], ["gemma4_text", "gpt_oss", "mistral"]


def assert_holds(model, cache, tokens):
    assert len(cache) == len(tokens)
    logits = model.forward([chain(cache, [7], [0])]).logits[0]
    assert_same_bits(logits, score(model, [*tokens, 7])[-1])


@pytest.mark.parametrize("family", RECURRENT + SLIDING)
def test_every_length_is_either_reached_exactly_or_refused(tmp_path, family):
    model, marks = open_model(make_family(tmp_path, family)), [1, 100, 250]
    cache = model.new_cache()
    cache.mark(marks)
    prefill(model, cache, TOKENS)
    reached = [n for n in range(401) if cache.reachable(n) == n]
    if family in RECURRENT:
        assert reached == [0, *marks, 400]
    else:
        assert {*range(101), *range(250 - 64, 251), *range(400 - 64, 401)} <= set(reached)
        assert not {120, 260} & set(reached)
    for length in range(401):
        assert cache.reachable(length) == max(n for n in reached if n <= length)
        if length not in reached:
            with pytest.raises(ValueError, match="go back"):
                cache.truncate(length)
        elif {length - 1, length + 1} - set(reached):
            assert_holds(model, cache.fork(length), TOKENS[:length])
    assert_holds(model, cache, TOKENS)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_fork_has_the_states_that_it_marks_again(tmp_path, family):
    model = open_model(make_family(tmp_path, family))
    cache = model.new_cache()
    cache.mark([20, 200, 390])
    prefill(model, cache, TOKENS)
    fork = cache.fork(200)
    fork.mark([20, 110, 330])
    prefill(model, fork, other := random_tokens(300, seed=1))
    assert [fork.reachable(n) for n in (110, 200, 330)] == [20, 20, 330]
    assert_holds(model, fork.fork(330), TOKENS[:200] + other[:130])
    fork.truncate(20)
    assert_holds(model, fork, TOKENS[:20])
    assert_holds(model, cache.fork(390), TOKENS[:390])


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text"])
def test_a_mark_inside_an_accepted_branch(tmp_path, family):
    model = open_model(make_family(tmp_path, family))
    cache = model.new_cache()
    cache.mark([2])
    model.forward([Segment(cache, [1, 2, 3, 4, 5], [-1, 0, 0, 1, 2], [])])
    cache.commit([0, 2, 4])
    prefill(model, cache, TOKENS)
    assert_holds(model, cache.fork(2), [1, 3])


def test_a_cache_without_windows_or_states_reaches_every_length(tiny_target):
    model = open_model(tiny_target)
    prefill(model, cache := model.new_cache(), TOKENS)
    assert model.info.cache_bounds is None
    assert [cache.reachable(n) for n in (0, 7, 400, 500)] == [0, 7, 400, 400]


def test_sliding_layers_take_no_more_memory_as_the_text_grows(tmp_path):
    sizes = {"head_dim": 512, "num_key_value_heads": 4, "max_position_embeddings": 8192}
    model, process = open_model(make_family(tmp_path, "mistral", **sizes)), psutil.Process()
    prefill(model, cache := model.new_cache(), TOKENS)
    before = process.memory_info().rss
    prefill(model, cache, TOKENS * 10)
    assert process.memory_info().rss - before < 4000 * model.info.cache_bytes_per_token / 5
