import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.tokenizer.spelling import Speller, shared_length, split_unfinished, starts_character
from tests.vocabularies import TEXTS, byte_level, make_codec, metaspace, without_bytes

PIECES = st.sampled_from([*" \n\taé▁語🚀\x02", " the", "<|im_end|>", "<0x41>"]).map(str.encode)
DATA = st.lists(PIECES | st.binary(max_size=2), max_size=8).map(b"".join)


def speller_of(tokenizer):
    codec = make_codec(tokenizer)
    return Speller(codec, codec.is_text)


@pytest.mark.parametrize("make", [byte_level, metaspace])
def test_any_bytes_are_spelled_exactly_with_ordinary_tokens(make):
    speller = speller_of(make())

    @settings(derandomize=True, max_examples=300, deadline=None)
    @given(DATA)
    def check(data):
        ids = speller.spell(data)
        assert speller.join(ids) == data
        assert all(map(speller.codec.is_text, ids))

    check()


@pytest.mark.parametrize("make", [byte_level, metaspace])
@pytest.mark.parametrize("name", TEXTS)
def test_a_text_gets_the_tokenizers_own_cut(make, name):
    text = f" {TEXTS[name]}"
    assert list(speller_of(make()).spell(text.encode())) == make().encode(text).ids


def test_only_what_the_vocabulary_lacks_is_left_out():
    speller = speller_of(without_bytes())
    assert speller.join(speller.spell("per ☂ son".encode() + b"\xff!")) == b"per  son!"


def test_white_space_is_read_both_ways(small_codec):
    speller = Speller(small_codec, small_codec.is_text)
    pieces = [list(map(speller.token_bytes, ids)) for ids in speller.readings(b"a\n\n")]
    assert pieces == [[b"a", b"\n", b"\n"], [b"a", b"\n\n"]]


@pytest.mark.parametrize(
    ("whole", "unfinished"),
    [
        (b"", b""),
        ("a語".encode(), b""),
        (b"a", b"\xf0\x9f\x9a"),
        (b"\x80", b""),
        (b"\xe8a", b"\xc3"),
    ],
)
def test_split_unfinished(whole, unfinished):
    assert split_unfinished(whole + unfinished) == (whole, unfinished)


def test_small_helpers():
    assert [starts_character(data) for data in (b"a", b"\xe8", b"\xaa\x9e")] == [True, True, False]
    assert [shared_length([1, 2], other) for other in ([], [1, 3], [1, 2, 3])] == [0, 1, 2]
