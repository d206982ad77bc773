import numpy as np
import pytest

from forerun.backends.native.matrix import pack
from forerun.drafters.interface import Context
from forerun.drafters.tapped import shortlist
from forerun.drafters.tapped.shortlist import OutputLayer, PackedTable, Shortlist

SIZE, COMMON, WIDTH = 20_000, 5024, 40
RNG = np.random.default_rng(0)
TABLES = RNG.standard_normal((2, SIZE, WIDTH), np.float32)
STATES = RNG.standard_normal((5, WIDTH), np.float32)


@pytest.fixture(scope="module")
def layer():
    tables = [PackedTable(pack(table, "f32"), 2) for table in TABLES]
    return OutputLayer(tables, np.arange(SIZE), 2, shortlist_dtype="f32")


def opened(*prompt):
    return Shortlist(Context(list(prompt), len(prompt), None))


def rare_tokens(layer, shortlists):
    """For each row, once its logits have been checked in both tables."""
    for index, table in enumerate(TABLES):
        scores = layer.scores(STATES[: len(shortlists)], shortlists, index)
        for (ids, logits), state in zip(scores, STATES, strict=False):
            np.testing.assert_allclose(logits, table[ids] @ state, atol=1e-4)
            assert ids[:COMMON].tolist() == list(range(COMMON))
    return [ids[COMMON:].tolist() for ids, _ in scores]


def test_each_request_adds_its_own_tokens(layer):
    a, b, c = opened(3, 9000, 7000, 9000), opened(1), opened(19_999)
    assert rare_tokens(layer, [a, a, b, c, a]) == [[9000, 7000]] * 2 + [[], [19_999], [9000, 7000]]


def test_it_grows_with_the_reply(layer):
    own = opened(1)
    for count in range(1, 40):
        own.context.tokens += [*range(9), 6000 + count]
        assert rare_tokens(layer, [own]) == [list(range(6001, 6001 + count))]


def test_a_full_list_keeps_the_tokens_last_used(layer):
    assert rare_tokens(layer, [opened(*range(6000, 9000), 6000)]) == [[*range(8489, 9000), 6000]]


def test_a_reply_of_rare_tokens_gets_the_whole_layer_for_a_while(layer):
    own, other = opened(1), opened(6000)
    own.context.tokens += range(9000, 9020)
    assert rare_tokens(layer, [other, own, other]) == [[6000], list(range(COMMON, SIZE)), [6000]]
    own.context.tokens += [1] * 60
    assert rare_tokens(layer, [own]) == [list(range(9000, 9020))]


@pytest.mark.parametrize(("size", "common"), [(259, 259), (49_152, 12_288), (262_144, 32_768)])
def test_only_a_large_vocabulary_is_trimmed(size, common):
    assert shortlist.common_size(size) == common
