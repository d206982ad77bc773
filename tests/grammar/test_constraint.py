import json

import jsonschema
import numpy as np
import pytest

from forerun.errors import RequestError
from tests.grammar.compiling import compile_format, lexicon_of
from tests.tiny import VOCAB_SIZE, byte_tokenizer, letter_tokenizer

EOS = 258
LEXICON = lexicon_of(byte_tokenizer(), VOCAB_SIZE)
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "犬", None]}},
}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def grammar_of(schema, vocab_size=VOCAB_SIZE, eos_ids=(EOS,)):
    return compile_format(lexicon_of(byte_tokenizer(), vocab_size), as_format(schema), eos_ids)


def following(state, text):
    mask = state.allowed(list(text.encode()))
    return None if mask is None else set(np.flatnonzero(mask).tolist())


def chain(links):
    definitions = {f"d{i}": {"additionalProperties": {"$ref": f"#/$defs/d{i + 1}"}} for i in links}
    return {"$defs": {**definitions, f"d{len(links)}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def test_text_needs_no_grammar():
    assert compile_format(LEXICON, {"type": "text"}, ()) is None


@pytest.mark.parametrize("seed", range(8))
def test_walks_fit_the_schema_and_looking_ahead_changes_nothing(seed):
    random, grammar = np.random.default_rng(seed), grammar_of(PERSON)
    walker, tokens, masks = grammar.start(), [], []
    while EOS not in tokens:
        masks.append(walker.allowed(()))
        tokens.append(int(random.choice(np.flatnonzero(masks[-1]))))
        walker.push(tokens[-1])
    jsonschema.validate(json.loads(bytes(tokens[:-1])), PERSON)

    state = grammar.start()
    for at, token in enumerate(tokens):
        ahead = min(at + int(random.integers(1, 6)), len(tokens) - 1)
        assert np.array_equal(state.allowed(tokens[at:ahead]), masks[ahead])
        assert state.allowed([*tokens[at:ahead], 0]) is None  # JSON never holds a bare NUL
        assert np.array_equal(state.allowed(()), masks[at])
        state.push(token)


def test_json_object_is_an_object_and_then_the_end():
    state = compile_format(LEXICON, {"type": "json_object"}, {256, EOS}).start()
    assert following(state, "") == {ord("{")}
    assert following(state, '{\n  "a": [\n    1\n  ]\n}') == {256, EOS}
    assert following(state, "{\n\n") is None
    assert state.allowed([*b"{}", EOS]) is None
    assert state.allowed([-1]) is None and state.allowed([VOCAB_SIZE]) is None


def test_an_eos_that_spells_text_cannot_cut_a_string_short():
    state = grammar_of({"type": "string"}, eos_ids=[ord("!")]).start()
    assert ord("!") not in following(state, '"a')
    assert following(state, '"a"') == {ord("!")}


@pytest.mark.parametrize("vocab_size", [257, 320])
def test_the_mask_has_the_models_size_and_no_padding_or_special_token(vocab_size):
    mask = grammar_of({"type": "string"}, vocab_size, [256]).start().allowed(list(b'"'))
    assert mask.shape == (vocab_size,) and mask[ord("a")] and not mask[256:].any()


def test_a_dead_end_fails_the_reply_only_if_the_reply_goes_there():
    schema = {
        "$defs": {"void": {"$ref": "#/$defs/void"}},
        "anyOf": [
            {"type": "array", "items": {"$ref": "#/$defs/void"}, "minItems": 1},
            {"const": 7},
        ],
    }
    state = grammar_of(schema).start()
    assert following(state, "[ ") is None
    assert following(state, "7") == {EOS}
    with pytest.raises(RequestError, match="no way to go on"):
        for token in b"[ ":
            state.push(token)
        state.allowed(())


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ("json", "must be an object"),
        ({"type": "yaml"}, "must be an object"),
        ({"type": "json_schema"}, "json_schema.schema"),
        (as_format({"type": "integer", "minimum": 3, "maximum": 2}), "Unsatisfiable"),
        (as_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (as_format({"$ref": "#"}), "no way to go on"),
        (as_format({"$ref": "#/$defs/absent"}), "cannot be enforced"),
        (as_format({"const": "\ud800"}), "cannot be read"),
        (as_format({"const": float("nan")}), "not JSON"),
        (as_format({"description": "x" * 100_000}), "limit is 100000"),
        (as_format(chain(range(1200))), "limit is 500"),
    ],
)
def test_a_bad_format_is_refused_in_one_line(response_format, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        compile_format(LEXICON, response_format, {EOS})
    assert caught.value.field == "response_format" and "\n" not in str(caught.value)


def test_a_chain_of_references_within_the_limit_compiles():
    assert ord("{") in following(grammar_of(chain(range(120))).start(), '{"a":')


def test_a_model_that_cannot_write_json_is_refused():
    with pytest.raises(RequestError, match="eos_token_id"):
        grammar_of(PERSON, eos_ids=())
    with pytest.raises(RequestError, match="byte-level"):
        compile_format(lexicon_of(letter_tokenizer(8), 8), {"type": "json_object"}, {7})
