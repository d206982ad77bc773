import random

import pytest

from forerun.tokenizer.codec import Codec
from forerun.tokenizer.detokenizer import TextStream
from tests.tiny import byte_tokenizer

TEXT = "雨の東京 ok 🌧️ 終"
END = 258  # <|im_end|>


@pytest.fixture(scope="module")
def codec():
    return Codec(byte_tokenizer(), "bytes", None, {})


def run(stream, ids):
    return "".join(map(stream.push, ids)) + stream.flush()


@pytest.mark.parametrize("text", [TEXT, "ok  ok\n\n   ok \ufffd ok "])
def test_every_chunk_is_whole_characters_and_they_join_to_the_text(any_codec, text):
    ids = any_codec.opened(any_codec.encode(text))
    stream, shown = TextStream(any_codec, []), ""
    for token_id in ids:
        shown += stream.push(token_id)
        assert text.startswith(shown)
    assert shown == text == any_codec.decode(ids)
    assert stream.flush() == ""


def test_a_continuation_keeps_its_first_space(any_codec):
    prompt = any_codec.opened(any_codec.encode("it is"))
    reply = any_codec.opened(any_codec.encode("it is ok"))[len(prompt) :]
    assert run(TextStream(any_codec, [], prompt), reply) == " ok"
    assert run(TextStream(any_codec, []), reply) == any_codec.tokenizer.decode(reply)


def test_random_ids_stream_as_they_decode(any_codec):
    rng = random.Random(0)
    for _ in range(200):
        ids = [rng.randrange(300) for _ in range(rng.randrange(12))]
        text = run(TextStream(any_codec, []), ids)
        assert text == any_codec.decode(ids)
        # Byte fallback blanks a whole run of bytes for one bad one; we keep the good characters.
        if "\ufffd" not in text or any_codec.name in ("bytes", "smollm2"):
            assert text == any_codec.tokenizer.decode(ids)


def test_a_stop_string_at_any_offset_cuts_the_text_before_it(any_codec):
    ids = any_codec.encode(TEXT)
    for start in range(len(TEXT)):
        for end in range(start + 1, len(TEXT) + 1):
            stream = TextStream(any_codec, ["never", TEXT[start:end]])
            assert run(stream, ids) == TEXT[: TEXT.index(TEXT[start:end])]
            assert stream.stopped


def test_overlapping_stops_hold_back_no_more_than_they_must(codec):
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        stream, seen, shown = TextStream(codec, stops), "", ""
        while not any(stop in seen for stop in stops):
            assert not stream.stopped
            held = next(
                seen[i:] for i in range(len(seen) + 1) if any(s.startswith(seen[i:]) for s in stops)
            )
            assert shown + held == seen
            seen += rng.choice("abc")
            shown += stream.push(ord(seen[-1]))
        assert stream.stopped
        assert shown + stream.flush() == seen[: min(seen.find(s) for s in stops if s in seen)]


def test_half_a_stop_string_is_released_at_the_end(codec):
    stream = TextStream(codec, ["STOP", ""])
    assert "".join(map(stream.push, b"to ST")) == "to "
    assert stream.flush() == "ST"
    assert not stream.stopped


def test_half_a_character_at_the_end_is_one_replacement_mark(codec):
    assert run(TextStream(codec, []), "a雨".encode()[:-1]) == "a\ufffd"


@pytest.mark.parametrize(
    ("stop", "expected", "stopped"),
    [
        ("<|im_end|>", "a", True),
        ("<|im_end|>b", "a", True),
        ("<|im_end|>c", "ab", False),
        ("end", "ab", False),
        ("ab", "", True),
    ],
)
def test_special_tokens_are_hidden_and_stop_only_when_spelled(codec, stop, expected, stopped):
    stream = TextStream(codec, [stop])
    assert run(stream, [ord("a"), END, ord("b")]) == expected
    assert stream.stopped == stopped


def test_ids_past_the_tokenizer_are_empty_even_inside_a_character(codec):
    first, *rest = "雨".encode()
    assert run(TextStream(codec, ["x"]), [first, 300, *rest, 2**40]) == "雨"


def test_a_special_token_in_a_stop_counts_however_it_is_spelled(codec):
    for ids in ([END], b"<|im_end|>"):
        stream = TextStream(codec, ["<|im_end|>b"])
        assert run(stream, [ord("a"), *ids, ord("b")]) == "a"
        assert stream.stop_string == "<|im_end|>b"
    first, *rest = "雨".encode()
    assert run(TextStream(codec, ["<|im_end|>b"]), [first, END, *rest]) == "雨"
