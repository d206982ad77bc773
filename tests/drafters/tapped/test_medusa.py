import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

import forerun
from forerun.backends.interface import Segment, chain
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.interface import Ask, Context
from forerun.drafters.tapped.medusa import (
    HEADS_FILE,
    MAX_NODES,
    describe_target,
    guess_tree,
    load_medusa,
)
from forerun.drafters.tapped.shortlist import Scores
from forerun.errors import ForerunError
from forerun.sampling import acceptance
from tests.cases import slow_after
from tests.native import open_model
from tests.tiny import VOCAB_SIZE, edit_json, make_checkpoint, save_tensors

SIZE = 64


def load(folder, dtype="auto", backend="native"):
    return open_model(
        folder,
        dtype=dtype,
        backend=backend,
        device=None,
        threads=1,
        trust_remote_code=False,
    )


def random_heads(num_heads=3, num_layers=1, own_output=False):
    rng = np.random.default_rng(0)
    tensors = {}
    for head in range(num_heads):
        for layer in range(num_layers):
            tensors[f"{head}.{layer}.linear.weight"] = rng.normal(0, 0.1, (SIZE, SIZE))
            tensors[f"{head}.{layer}.linear.bias"] = rng.normal(0, 0.5, SIZE)
        if own_output:
            tensors[f"{head}.{num_layers}.weight"] = rng.normal(0, 0.2, (VOCAB_SIZE, SIZE))
    return tensors


def write_heads(folder, tensors, dtype="f32", **config):
    folder.mkdir(exist_ok=True)
    save_tensors(folder / HEADS_FILE, tensors, dtype)
    config = {"medusa_num_heads": 2, "medusa_num_layers": 1, **config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def open_heads(folder, target):
    return load_medusa(open_checkpoint(folder), target, 1)


def state_of(medusa, hidden):
    state = medusa.open(Context([1], 1, None))
    state.receive(hidden[None])
    return state


def logits_of(medusa, hidden, depth):
    """(heads, rows, vocab_size)."""
    scores = medusa.scores([state_of(medusa, row) for row in hidden], depth)
    return np.array([[head.logits for head in row] for row in scores]).swapaxes(0, 1)


def tree_of(logits, width, size):
    return guess_tree([Scores(np.arange(len(row)), row) for row in logits], width, size)


def paths(guesses, prefix=()):
    for guess in guesses:
        yield (path := (*prefix, guess.token))
        yield from paths(guess.children, path)


def softmax(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.fixture(scope="module")
def target(tiny_target):
    return load(tiny_target)


@pytest.mark.parametrize(
    ("num_layers", "own_output", "dtype", "tolerance"),
    [(1, False, "f32", 1e-4), (2, False, "f16", 0.02), (2, True, "bf16", 0.2)],
)
def test_heads_follow_the_published_formula(
    tmp_path, tiny_target, target, num_layers, own_output, dtype, tolerance
):
    tensors = random_heads(5, num_layers, own_output)  # the config says 2 heads of 1 layer
    medusa = open_heads(write_heads(tmp_path, tensors, dtype), target)
    hidden = np.random.default_rng(1).normal(size=(4, SIZE)).astype(np.float32)
    logits = logits_of(medusa, hidden, 9)
    assert logits.shape == (5, 4, VOCAB_SIZE)
    shared = open_checkpoint(tiny_target).weights()["lm_head.weight"].read()
    for head in range(5):
        x = hidden
        for layer in range(num_layers):
            name = f"{head}.{layer}.linear"
            z = x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]
            x = x + z / (1 + np.exp(-z))
        expected = x @ tensors.get(f"{head}.{num_layers}.weight", shared).T
        np.testing.assert_allclose(logits[head], expected, atol=tolerance)


@pytest.mark.parametrize("size", [1, 5, 32, 500])
def test_the_tree_holds_the_likeliest_paths(size):
    logits = np.random.default_rng(size).normal(0, 2, (3, 6)).astype(np.float32)
    probs = softmax(logits)
    chances = {
        path: np.prod([probs[head, token] for head, token in enumerate(path)])
        for depth in (1, 2, 3)
        for path in itertools.product(range(6), repeat=depth)
    }
    tree = tree_of(logits, 6, size)
    assert sorted(paths(tree)) == sorted(sorted(chances, key=chances.get, reverse=True)[:size])
    assert [g.confidence for g in tree] == pytest.approx(sorted(probs[0])[::-1][: len(tree)], 1e-4)
    assert all(guess.draft_probs is None for guess in tree)


def test_a_head_that_gives_nan_ends_the_tree():
    logits = np.float32([[0, 1], [np.nan, 0], [1, 0]])
    assert list(paths(tree_of(logits, 2, 9))) == [(1,), (0,)]


def test_each_ask_gets_its_own_depth_and_width(tmp_path, target):
    medusa = open_heads(write_heads(tmp_path, random_heads()), target)
    states = np.random.default_rng(2).normal(size=(3, SIZE)).astype(np.float32)
    asks = [
        Ask(state_of(medusa, hidden), [()], depth, width)
        for hidden, depth, width in [
            (states[0], 1, 3),
            (states[1], 8, 1),
            (states[2], 2, 9),
            (states[2], 0, 9),
        ]
    ]
    wide, deep, full, none = (list(paths(answer[()])) for answer in medusa.propose(asks))
    logits = logits_of(medusa, states, 3)
    assert none == []
    assert wide == [(token,) for token in np.argsort(-logits[0, 0])[:MAX_NODES]]
    assert deep == [tuple(logits[:depth, 1].argmax(-1)) for depth in (1, 2, 3)]
    assert (len(full), max(map(len, full))) == (MAX_NODES, 2)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8", "q4"])
def test_logits_in_a_tree_equal_those_of_each_path_as_a_chain(tiny_target, dtype):
    model, prompt = load(tiny_target, dtype), list(b"a prompt")
    logits = np.random.default_rng(3).normal(0, 3, (4, VOCAB_SIZE)).astype(np.float32)
    nodes = sorted(paths(tree_of(logits, 4, MAX_NODES)), key=len)
    assert len(nodes[-1]) > 2
    cache = model.new_cache()
    model.forward([chain(cache, prompt)])
    cache.commit(range(len(prompt)))
    parents = [nodes.index(path[:-1]) if path[:-1] else -1 for path in nodes]
    segment = Segment(cache, [path[-1] for path in nodes], parents, range(len(nodes)))
    for path, row in zip(nodes, model.forward([segment]).logits, strict=True):
        tokens = [*prompt, *path]
        alone = model.forward([chain(model.new_cache(), tokens, [len(tokens) - 1])])
        assert row.tobytes() == alone.logits[0].tobytes()


def test_published_heads_are_refused_by_name_or_size(tmp_path, tiny_target, target):
    heads = write_heads(tmp_path, random_heads(), base_model_name_or_path="lmsys/vicuna-7b-v1.3")
    with pytest.raises(ForerunError, match=rf"lmsys/vicuna-7b-v1.3, not .*{tiny_target.name}"):
        open_heads(heads, target)
    stem = tiny_target.name
    for name in (f"owner/{stem.upper()}", f"/hub/models--owner--{stem}/snapshots/0abc", None):
        edit_json(heads / "config.json", base_model_name_or_path=name)
        assert len(open_heads(heads, target).heads) == 3
    with pytest.raises(ForerunError, match="narrow is a model of another size"):
        open_heads(heads, load(make_checkpoint(tmp_path / "narrow", hidden_size=32)))


def test_our_heads_know_their_target_by_its_weights(tmp_path, tiny_target, tiny_draft, target):
    heads = write_heads(tmp_path / "heads", random_heads(), **describe_target(target))
    moved = shutil.copytree(tiny_target, tmp_path / "moved")
    for dtype in ("f32", "bf16", "f16", "q8", "q4"):
        open_heads(heads, load(moved, dtype))
    namesake = make_checkpoint(tmp_path / tiny_target.name, seed=1)
    for other in (load(namesake), load(namesake, "q4"), load(tiny_draft)):
        with pytest.raises(
            ForerunError, match=rf"trained for .*{tiny_target.name}, and .* other w"
        ):
            open_heads(heads, other)


@pytest.mark.parametrize(
    ("drop", "extra", "config", "message"),
    [
        ("1.0.linear.bias", None, {}, r"1\.0\.linear\.bias"),
        (None, "lm_head.weight", {}, "not in Medusa's layout"),
        (None, "0.5.weight", {}, "not in Medusa's layout"),
        (None, None, {"forerun_format_version": 2}, "format 2.*upgrade Forerun"),
        (None, None, {"forerun_target_probe": [1]}, "damaged"),
    ],
)
def test_unreadable_heads_are_refused(tmp_path, target, drop, extra, config, message):
    tensors = random_heads()
    tensors.pop(drop, None)
    if extra:
        tensors[extra] = np.zeros(1)
    with pytest.raises(ForerunError, match=message):
        open_heads(write_heads(tmp_path, tensors, **config), target)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A target with four tokens, for which even random heads are often right."""
    folder = tmp_path_factory.mktemp("letters")
    return make_checkpoint(folder / "target", vocab_size=4), write_heads(
        folder / "heads", random_heads()
    )


@pytest.mark.parametrize("backend", slow_after(1, ["native", "torch"]))
def test_text_equals_plain(letters, backend):
    model, heads = letters
    with (
        forerun.load(str(model), draft="none", backend=backend, threads=1) as plain,
        forerun.load(str(model), draft=str(heads), gamma=7, backend=backend, threads=1) as engine,
    ):
        for options in ({}, {"temperature": 1.5, "seed": 4}):
            reply = engine.generate("abca", max_tokens=60, **options)
            assert reply.token_ids == plain.generate("abca", max_tokens=60, **options).token_ids
            assert 0 < reply.stats.accepted < reply.stats.drafted


def fit_of_samples(letters, count):
    """The p-value of unseeded four-token replies against their enumerated distribution."""
    folder, heads = letters
    model, prompt, temperature = load(folder), [0, 1, 2], 2.5
    expected = {}
    for reply in itertools.product(range(4), repeat=4):
        logits = model.forward([chain(model.new_cache(), [*prompt, *reply], range(2, 6))]).logits
        expected[reply] = count * softmax(logits / temperature)[range(4), reply].prod()
    with forerun.load(str(folder), draft=str(heads), gamma=5, threads=1) as engine:
        results = engine.generate_many([prompt] * count, max_tokens=4, temperature=temperature)
        replies = [reply for _, reply in results]
    assert sum(reply.stats.accepted for reply in replies) > count / 2
    # A draft here is at most 2 deep, so 5 guesses must branch.
    assert min(reply.stats.drafted for reply in replies) >= 5
    seen = Counter(tuple(reply.token_ids) for reply in replies)
    bins = [[reply] for reply in expected if expected[reply] >= 8]
    bins.append([reply for reply in expected if expected[reply] < 8])
    return chisquare(
        [sum(seen[reply] for reply in group) for group in bins],
        [sum(expected[reply] for reply in group) for group in bins],
    ).pvalue


@pytest.mark.slow
def test_unseeded_sampling_over_trees_has_the_targets_distribution(letters):
    assert fit_of_samples(letters, 1000) > 1e-6


@pytest.mark.slow
def test_forgetting_the_residual_between_siblings_fails_that_fit(letters, monkeypatch):
    monkeypatch.setattr(acceptance, "after_refusal", lambda p, q, x: p)
    assert fit_of_samples(letters, 1000) < 1e-6
