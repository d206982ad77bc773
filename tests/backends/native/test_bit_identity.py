"""A token's logits depend on its path alone."""

import functools
from itertools import product

import numpy as np
import pytest

from forerun import _kernels
from forerun.backends.interface import Segment, chain
from tests.native import DTYPES, assert_same_bits, instruction_set, open_model, random_tokens, score
from tests.tiny import FAMILIES, make_checkpoint

TOKENS = random_tokens(300)


# No size is a whole number of vectors, and one layer of the two has a window.
ODD = {
    "model_type": "qwen3",
    "hidden_size": 72,
    "intermediate_size": 270,
    "num_attention_heads": 6,
    "head_dim": 36,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 8,
    "max_window_layers": 1,
}
CONFIGS = {
    "odd": ODD,
    "wide heads": ODD | {"head_dim": 300, "num_attention_heads": 2, "num_key_value_heads": 1},
    "odd delta net": FAMILIES["qwen3_5_moe_text"]
    | {"model_type": "qwen3_5_moe_text", "hidden_size": 72, "linear_key_head_dim": 20},
    **{family: {"model_type": family, **config} for family, config in FAMILIES.items()},
}
# Between them, these use every op. The products of each dtype are the same in every family.
USUAL = [("odd", dtype) for dtype in DTYPES] + [
    (name, "q8") for name in ("wide heads", "odd delta net", "gemma4_text", "gpt_oss", "lfm2")
]
# Attention has two forms, by the cache.
OTHERS = [each for each in product(CONFIGS, ("f32", "q8")) if each not in USUAL]
every_model = pytest.mark.parametrize(
    ("folder", "dtype"),
    USUAL + [pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS],
    indirect=["folder"],
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def make(name):
        return make_checkpoint(tmp_path_factory.mktemp("model"), **CONFIGS[name])

    return make


@pytest.fixture
def folder(request, folders):
    return folders(request.param)


@every_model
def test_row_counts_threads_and_chunks(folder, dtype):
    models = [open_model(folder, dtype, threads) for threads in (1, 2, 3)]
    expected = score(models[0], TOKENS, 1)
    for block in range(2, 18):
        assert_same_bits(score(models[block % 3], TOKENS[:64], block), expected[:64])
    for model, block in zip(models, (300, 63, 97), strict=True):
        assert_same_bits(score(model, TOKENS, block), expected)


@every_model
def test_every_instruction_set_equals_the_reference(folder, dtype):
    with instruction_set("portable"):
        expected = score(open_model(folder, dtype), TOKENS[:80])
    for name in _kernels.instruction_sets():
        with instruction_set(name):
            model = open_model(folder, dtype)
            for block in (1, 7, 80):
                assert_same_bits(score(model, TOKENS[:80], block), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("source", ["bf16", "f16"])
def test_every_instruction_set_packs_other_sources_alike(tmp_path, dtype, source):
    folder = make_checkpoint(tmp_path, dtype=source)
    with instruction_set("portable"):
        expected = score(open_model(folder, dtype), TOKENS[:20])
    for name in _kernels.instruction_sets():
        with instruction_set(name):
            assert_same_bits(score(open_model(folder, dtype), TOKENS[:20]), expected)


@every_model
@pytest.mark.parametrize("length", [0, 60, 250])
def test_a_tree_equals_its_chains_and_so_does_what_follows(folder, dtype, length):
    model, rng = open_model(folder, dtype, 2), np.random.default_rng(length)
    cache = model.new_cache()
    if length:
        model.forward([chain(cache, TOKENS[:length])])
        cache.commit(range(length))
    tokens = random_tokens(40, seed=1)
    parents = [int(rng.integers(max(-1, i - 4), i)) for i in range(40)]
    logits = np.concatenate(
        [
            model.forward([Segment(cache, tokens[a:b], parents[a:b], range(b - a))]).logits
            for a, b in ((0, 9), (9, 40))
        ]
    )
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else ()), node])
        text = TOKENS[:length] + [tokens[i] for i in paths[-1]]
        if node % 3 == 0:
            assert_same_bits(logits[node], score(model, text)[-1])
    cache.commit(paths[-1])
    after = model.forward([chain(cache, [5], [0])]).logits[0]
    assert_same_bits(after, score(model, [*text, 5])[-1])


@every_model
def test_the_rows_whose_logits_are_wanted_change_nothing(folder, dtype):
    model = open_model(folder, dtype, 2)
    expected, wanted = score(model, TOKENS[:200]), {200: [0, 3, 150, 199], 9: [], 70: [69]}
    batch = [chain(model.new_cache(), TOKENS[:length], rows) for length, rows in wanted.items()]
    assert_same_bits(model.forward(batch).logits, expected[[0, 3, 150, 199, 69]])


@every_model
def test_forks_in_one_batch_do_not_touch_each_other(folder, dtype):
    model = open_model(folder, dtype, 2)
    first = model.new_cache()
    first.mark([64, 70])
    model.forward([chain(first, TOKENS[:100])])
    first.commit(range(100))
    caches = [first, *(first.fork(length) for length in (100, 70, 64, 0))]
    texts = [TOKENS[: len(cache)] for cache in caches]
    for step in range(2):
        new = [random_tokens(3 + i, seed=10 * step + i) for i in range(len(caches))]
        batch = [chain(c, tokens, [len(tokens) - 1]) for c, tokens in zip(caches, new, strict=True)]
        for i, row in enumerate(model.forward(batch).logits):
            caches[i].commit(range(len(new[i])))
            texts[i] += new[i]
            assert_same_bits(row, score(model, texts[i])[-1])


# Attention weighs 256 positions at a time, and many threads share those sections.
LONG = ODD | {"max_position_embeddings": 1024, "num_key_value_heads": 1}


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(
    "config", [LONG, LONG | {"sliding_window": 300}, LONG | {"num_key_value_heads": 6}]
)
def test_many_threads_on_a_long_text_and_on_trees_across_sections(tmp_path, config, threads):
    folder, text = make_checkpoint(tmp_path, **config), random_tokens(790)
    one, many = open_model(folder, "q8"), open_model(folder, "q8", threads)
    expected, cache = score(one, text), many.new_cache()
    # The text goes on along the odd rows, each of which has a wrong sibling before it.
    parents = [max(-1, row // 2 * 2 - 1) for row in range(16)]
    for start in (1, 250, 508, 767, 780):
        known = range(len(cache), start)
        segment = chain(cache, [text[i] for i in known], range(len(known)))
        assert_same_bits(many.forward([segment]).logits, expected[known])
        cache.commit(range(len(known)))
        tokens = [each for token in text[start : start + 8] for each in (token ^ 1, token)]
        logits = many.forward([Segment(cache, tokens, parents, range(16))]).logits
        assert_same_bits(logits[1::2], expected[start : start + 8])
        cache.commit(range(1, 16, 2))
    assert_same_bits(many.forward([chain(cache, [text[788]], [0])]).logits[0], expected[788])


@pytest.mark.parametrize("folder", ["odd delta net", "gpt_oss"], indirect=True)
def test_many_threads_on_experts_recurrences_and_sinks(folder):
    expected = score(open_model(folder, "q8"), TOKENS)
    for threads in (16, 64):
        assert_same_bits(score(open_model(folder, "q8", threads), TOKENS, 59), expected)
