"""What `backends.interface` promises, asked of every back end and of each way that torch runs.

The reference is always transformers' pass over the whole text, without a cache.
"""

import copy
import random
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun.backends.interface import NEWEST_FINAL, Model, Segment, Taps, chain
from forerun.errors import ForerunError
from forerun.models.spec import FINAL
from tests.backends.torch.zoo import WINDOW, make_model, plain_logits, random_tokens, save_model
from tests.cases import slow
from tests.native import open_model
from tests.tiny import make_checkpoint

BOTH = ["native-llama", "torch-llama", "native-mistral", "torch-mistral"]
TREES = [*BOTH, "torch-gemma3_text", "torch-gpt_oss"]
CHAINS = ["torch-bloom", "torch-gpt_neo", "torch-roformer"]
RECURRENT = ["torch-mamba", "torch-qwen3_5_text"]
ROLLBACK = TREES + CHAINS
ALL = ROLLBACK + RECURRENT
SLOW = ["torch-mistral", "torch-gemma3_text", "torch-gpt_neo"]  # others have the same runners


def on(names):
    usual = [name for name in names if name not in SLOW]
    others = slow(*(name for name in names if name in SLOW))
    return pytest.mark.parametrize("subject", usual + others, indirect=True)


@dataclass
class Subject:
    model: Model
    reference: Any

    def holding(self, tokens):
        held = self.model.new_cache()
        self.model.forward([chain(held, tokens)])
        held.commit(range(len(tokens)))
        return held

    def check(self, logits, texts):
        """Each row must be what follows its text."""
        expected = np.stack([plain_logits(self.reference, text)[-1] for text in texts])
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, expected, atol=3e-4)

    def check_holds(self, held, tokens):
        """The cache must hold these tokens and nothing pending. It gains a pending one."""
        assert len(held) == len(tokens)
        self.check(self.model.forward([chain(held, [7], [0])]).logits, [[*tokens, 7]])


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    @cache
    def build(name):
        backend, model_type = name.split("-", 1)
        folder = tmp_path_factory.mktemp(name)
        if name in BOTH:
            window = {"sliding_window": WINDOW} if model_type == "mistral" else {}
            make_checkpoint(folder, model_type=model_type, num_hidden_layers=3, **window)
        else:
            save_model(make_model(model_type), folder)
        model = open_model(
            folder,
            dtype="f32",
            backend=backend,
            device=None,
            threads=1,
            trust_remote_code=False,
        )
        return Subject(model, AutoModelForCausalLM.from_pretrained(folder))

    return build


@pytest.fixture
def subject(request, subjects):
    return subjects(request.param)


@pytest.mark.parametrize("name", ALL)
def test_info_states_the_capabilities(name, subjects):
    info, config = subjects(name).model.info, subjects(name).reference.config
    assert (info.backend, info.dtype) == (name.split("-")[0], "f32")
    assert (info.trees, info.rollback) == (name in TREES, name in ROLLBACK)
    assert (info.vocab_size, info.hidden_size) == (config.vocab_size, config.hidden_size)
    assert info.num_layers == config.num_hidden_layers
    assert (info.device, info.free_device_bytes) == ("cpu", None)
    assert info.cache_bytes_per_token > 0


@on(BOTH)
def test_info_states_the_sizes(subject):
    info = subject.model.info
    assert info.context == 512
    unpadded = 3 * 2 * 2 * 16 * 4  # layers, keys and values, heads, head width, f32
    assert unpadded <= info.cache_bytes_per_token < 2 * unpadded
    assert info.weight_bytes == pytest.approx(4 * subject.reference.num_parameters(), rel=0.1)


@on(ALL)
def test_a_text_read_in_chunks_has_the_logits_of_one_pass(subject):
    tokens, held, rows = random_tokens(100), subject.model.new_cache(), []
    for size in (1, 2, 11, 1, 1, 40, 3, 41):
        chunk = tokens[len(held) : len(held) + size]
        rows.append(subject.model.forward([chain(held, chunk, range(size))]).logits)
        held.commit(range(size))
    expected = plain_logits(subject.reference, tokens)
    np.testing.assert_allclose(np.concatenate(rows), expected, atol=3e-4)


@on(ALL)
def test_pending_tokens_are_continued_before_a_commit(subject):
    tokens, held = random_tokens(6), subject.model.new_cache()
    output = subject.model.forward([chain(held, tokens[:4])])
    assert output.logits.shape == (0, subject.model.info.vocab_size)
    assert not output.states
    logits = subject.model.forward([Segment(held, tokens[4:], [3, 4], [1])]).logits
    subject.check(logits, [tokens])
    assert len(held) == 0
    held.commit(range(6))
    subject.check_holds(held, tokens)


@on(TREES)
def test_trees_grow_over_several_passes_and_any_path_can_be_kept(subject):
    rng, text = random.Random(0), random_tokens(5)
    held = subject.holding(text)
    for _ in range(5):
        tokens, paths = [], {-1: []}
        for size in (3, 1, 4):
            new, parents = [rng.randrange(256) for _ in range(size)], []
            for node in range(len(tokens), len(tokens) + size):
                parents.append(rng.randrange(max(-1, node - 3), node))
                paths[node] = [*paths[parents[-1]], node]
            tokens += new
            logits = subject.model.forward([Segment(held, new, parents, range(size))]).logits
            nodes = range(len(tokens) - size, len(tokens))
            subject.check(logits, [text + [tokens[n] for n in paths[node]] for node in nodes])
        kept = paths[rng.randrange(4, 8)]
        held.commit(kept)
        text += [tokens[node] for node in kept]
    assert len(text) > 2 * WINDOW
    subject.check_holds(held, text)


@on(TREES)
def test_a_window_counts_positions_in_a_tree_deeper_than_itself(subject):
    text, tokens = random_tokens(3), random_tokens(24, seed=1)
    parents = [-1, -1, *range(22)]  # two chains, interleaved
    logits = subject.model.forward(
        [Segment(subject.holding(text), tokens, parents, [22, 23])]
    ).logits
    subject.check(logits, [text + tokens[0::2], text + tokens[1::2]])


@on(ROLLBACK)
def test_refused_guesses_leave_no_trace_well_past_the_window(subject):
    tokens, held, rows = random_tokens(3 * WINDOW), subject.model.new_cache(), []
    for token in tokens:
        rows.append(subject.model.forward([chain(held, [token, 1, 2, 3], [0])]).logits)
        held.commit([0])
    expected = plain_logits(subject.reference, tokens)
    np.testing.assert_allclose(np.concatenate(rows), expected, atol=3e-4)


@on(ROLLBACK)
def test_truncate_and_an_empty_commit_drop_what_is_pending(subject):
    tokens = random_tokens(30)
    held = subject.holding(tokens)
    subject.check_holds(held, tokens)
    held.commit([])
    subject.check_holds(held, tokens)
    for length in (30, 12, 3, 0):
        held.truncate(length)
        subject.check_holds(held, tokens[:length])


@on(ROLLBACK)
def test_forks_are_independent(subject):
    tokens, other = random_tokens(70), random_tokens(9, seed=1)
    parent = subject.holding(tokens)
    subject.model.forward([chain(parent, [1, 2])])
    empty, short, whole = parent.fork(0), parent.fork(20), parent.fork(70)
    subject.model.forward([chain(short, other)])
    short.commit(range(9))
    parent.commit([0, 1])
    subject.check_holds(parent, [*tokens, 1, 2])
    parent.truncate(4)
    subject.model.forward([chain(parent, other)])
    del parent
    subject.check_holds(empty, [])
    subject.check_holds(short, tokens[:20] + other)
    subject.check_holds(whole, tokens)


@on(ALL)
def test_a_batch_scores_each_segment_as_if_alone(subject):
    shapes = [(0, 3, [0, 2]), (25, 1, [0]), (2, 5, []), (9, 4, [1, 3]), (4, 20, [19]), (1, 1, [0])]
    segments, texts, wanted = [], [], []
    for seed, (past, new, rows) in enumerate(shapes):
        text = random_tokens(past + new, seed)
        held = subject.holding(text[:past]) if past else subject.model.new_cache()
        segments.append(chain(held, text[past:], rows))
        texts.append(text)
        wanted += [text[: past + row + 1] for row in rows]
    subject.check(subject.model.forward(segments).logits, wanted)
    for segment, text in zip(segments, texts, strict=True):
        segment.cache.commit(range(len(segment.tokens)))
        subject.check_holds(segment.cache, text)


@on(ALL)
def test_taps_are_what_the_output_layer_turns_into_the_logits(subject):
    model = subject.model
    segments = [chain(model.new_cache(), [3, 4, 5], [0, 2]), chain(model.new_cache(), [6], [0])]
    output = model.forward(segments, taps=NEWEST_FINAL)
    assert (output.states[FINAL].shape, output.states[FINAL].dtype) == (
        (3, model.info.hidden_size),
        np.float32,
    )
    with torch.no_grad():
        by_reference = subject.reference.get_output_embeddings()(torch.tensor(output.states[FINAL]))
    for logits in (output.logits, model.project(output.states[FINAL]), by_reference.numpy()):
        subject.check(logits, [[3], [3, 4, 5], [6]])


@on(ALL)
def test_an_output_outlives_the_next_pass(subject):
    first = subject.model.forward([chain(subject.model.new_cache(), [3], [0])], taps=NEWEST_FINAL)
    hidden = first.states[FINAL].copy()
    subject.model.forward([chain(subject.model.new_cache(), [4], [0])], taps=NEWEST_FINAL)
    subject.check(first.logits, [[3]])
    np.testing.assert_array_equal(first.states[FINAL], hidden)


# The other references report other states: after a head's own layer, or of each layer's output.
@on([name for name in ALL if name not in ("torch-roformer", "torch-mamba")])
@pytest.mark.parametrize("every_row", [False, True])
def test_taps_are_the_references_hidden_states(subject, every_row):
    model, texts, rows = subject.model, [random_tokens(12), [5, 6, 7]], [[3, 11], [2]]
    last = model.info.num_layers
    segments = [chain(model.new_cache(), *each) for each in zip(texts, rows, strict=True)]
    output = model.forward(segments, taps=Taps(frozenset([*range(last + 1), FINAL]), every_row))
    subject.check(output.logits, [texts[0][:4], texts[0], texts[1]])
    expected = []
    for tokens, own in zip(texts, rows, strict=True):
        with torch.inference_mode():
            states = subject.reference(torch.tensor([tokens]), output_hidden_states=True)
        expected.append(torch.cat(states.hidden_states)[:, slice(None) if every_row else own])
    # The reference's last state has been through the final norm.
    for tap, theirs in zip([*range(last), FINAL], torch.cat(expected, 1), strict=True):
        np.testing.assert_allclose(output.states[tap], theirs, atol=2e-4, rtol=2e-4)
    assert not np.allclose(output.states[last], output.states[last - 1], atol=1e-3)
    if norm := getattr(subject.reference.base_model, "norm", None):
        normed = norm(torch.tensor(output.states[last])).detach()
        np.testing.assert_allclose(normed, output.states[FINAL], atol=2e-4)
    with pytest.raises(ValueError, match="taps go from 0"):
        model.forward(segments[:1], taps=Taps(frozenset([last + 1])))


@on(BOTH)
def test_rows_of_the_tables_are_the_references(subject):
    model, reference, tokens = subject.model, subject.reference, [9, 0, 258]
    for ours, table in (
        (model.embeddings(tokens), reference.get_input_embeddings()),
        (model.output_rows(tokens), reference.get_output_embeddings()),
    ):
        np.testing.assert_array_equal(ours, table.weight.detach()[tokens])


@on(BOTH)
@pytest.mark.parametrize("layers", [{0}, {1}, {0, 2}])
def test_without_layers_equals_a_model_that_lacks_them(subject, layers):
    reference = copy.deepcopy(subject.reference)
    for layer in sorted(layers, reverse=True):
        del reference.model.layers[layer]
    smaller = Subject(subject.model.without_layers(layers), reference)
    assert smaller.model.info.num_layers == 3 - len(layers)
    assert smaller.model.info.weight_bytes < subject.model.info.weight_bytes
    tokens = random_tokens(12)
    smaller.check_holds(smaller.holding(tokens), tokens)
    subject.check_holds(subject.holding(tokens), tokens)


@on(BOTH)
@pytest.mark.parametrize("layers", [{3}, {-1}, {0, 1, 2}])
def test_without_layers_refuses_unknown_layers_or_all(subject, layers):
    with pytest.raises(ForerunError):
        subject.model.without_layers(layers)


BAD_SEGMENTS = [
    ([], [], []),
    ([1, 2], [-1], []),
    ([-1], [-1], []),
    ([10**6], [-1], []),
    ([1], [0], []),
    ([1, 2], [-1, -2], []),
    ([1], [-1], [1]),
    ([1], [-1], [-1]),
    ([1, 2], [-1, 0], [1, 0]),
    ([1, 2], [-1, 0], [0, 0]),
]


@on(ALL)
def test_a_bad_segment_fails_the_pass_and_changes_no_cache(subject):
    good, other = subject.holding([1, 2, 3]), subject.holding([4])
    bad_segments = [Segment(other, *fields) for fields in BAD_SEGMENTS]
    bad_segments.append(chain(good, [5]))  # the same cache twice
    bad_segments.append(chain(other, [5] * subject.model.info.context))
    if not subject.model.info.trees:
        bad_segments.append(Segment(other, [5, 6], [-1, -1], []))
    for bad in bad_segments:
        with pytest.raises(ValueError):
            subject.model.forward([chain(good, [8, 9], [1]), bad])
    subject.check_holds(good, [1, 2, 3])
    subject.check_holds(other, [4])


@on([*BOTH, "torch-gpt_neo"])
def test_the_last_position_of_the_context_is_usable_in_a_batch(subject):
    tokens = random_tokens(subject.model.info.context)
    segments = [
        chain(subject.holding(tokens[:-1]), tokens[-1:], [0]),
        chain(subject.model.new_cache(), [1, 2, 3], [2]),
    ]
    subject.check(subject.model.forward(segments).logits, [tokens, [1, 2, 3]])


@on(ALL)
def test_a_bad_commit_truncate_or_fork_changes_nothing(subject):
    held = subject.holding([1, 2, 3])
    subject.model.forward([chain(held, [4, 5])])
    calls = [(held.commit, path) for path in ([1], [0, 0], [0, 1, 2], [-1])]
    calls += [(method, length) for method in (held.truncate, held.fork) for length in (-1, 4)]
    if not subject.model.info.rollback:
        calls += [(held.commit, [0]), (held.commit, []), (held.truncate, 3), (held.fork, 3)]
    for method, argument in calls:
        with pytest.raises(ValueError):
            method(argument)
    held.commit([0, 1])
    subject.check_holds(held, [1, 2, 3, 4, 5])
