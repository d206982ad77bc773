"""Schemas as pydantic and zod write them, and schemas that cost too much."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import numpy as np
import psutil
import pydantic
import pytest
from pydantic import Field, TypeAdapter
from tokenizers import AddedToken

from forerun.errors import RequestError
from forerun.grammar import constraint as grammars
from forerun.grammar import trial
from forerun.grammar.lexicon import Lexicon
from forerun.tokenizer.codec import Codec
from tests.grammar.compiling import compile_format, lexicon_of
from tests.tiny import VOCAB_SIZE, byte_tokenizer
from tests.tokenizer.conftest import llama_tokenizer  # noqa: F401

EOS = 258
LEXICON = lexicon_of(byte_tokenizer(), VOCAB_SIZE)
ID = "6f1c2a9e-3b7d-4c58-9a01-5d2e8f7b6c43"


class Colour(enum.Enum):
    RED = "red"
    DOT = "a.b"


class Level(enum.IntEnum):
    LOW = 1


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list[Annotated["Cat | Dog", Field(discriminator="kind")]] = []


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", Field(discriminator="kind")]


@pytest.fixture
def no_trial(monkeypatch):
    """Saves starting a process for each harmless schema."""
    monkeypatch.setattr(trial, "compiles_within_limits", lambda *_: True)


def compiled(schema, lexicon=LEXICON, eos=EOS, **options):
    schema = schema if isinstance(schema, dict) else TypeAdapter(schema).json_schema()
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return compile_format(lexicon, response_format, [eos], **options)


def can_write(grammar, value):
    mask = grammar.start().allowed(list(json.dumps(value, ensure_ascii=False).encode()))
    return mask is not None and bool(mask[EOS])


def string(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def record(names, **keywords):
    values = {"type": "integer"}
    return {"type": "object", "propertyNames": names, "additionalProperties": values, **keywords}


def patterns_at_once(count):
    return {"allOf": [string(f"a{i}b") for i in range(count)]}


ENFORCED = [  # a schema or a type, values that it allows, and values that it does not
    (record({"type": "string"}), [{"a": 1}], [{"a": "b"}]),
    (record(string("^k\\d$")), [{"k1": 1, "k0": 2}], [{"k": 1}, {"k1": "b"}]),
    (record({"enum": ["a", "b"]}, required=["a", "b"]), [{"a": 1, "b": 2}], [{"a": 1}]),
    (record({"maxLength": 1}, properties={"id": {}}), [{"a": 1}], [{"id": 1}]),
    (Path, ["/a b/雨"], [1]),
    (bytes, ["a\0b"], [1]),
    (pydantic.SecretStr, ["x"], [None]),
    (pydantic.UUID4, [ID], [ID.replace("-4", "-1"), "x"]),
    (pydantic.Base64Bytes, ["", "YQ==", "YWJj"], ["Y", "YQ"]),
    (pydantic.IPvAnyAddress, ["10.0.0.1", "::", "fe80::1"], ["256.0.0.1", "1::2::3"]),
    (ipaddress.IPv4Interface, ["10.0.0.1/8"], ["10.0.0.1/33"]),
    (dict[Colour, int], [{}, {"red": 1, "a.b": 2}], [{"blue": 1}, {"red": "x"}]),
    (Annotated[dict[Colour, int], Field(max_length=1)], [{"a.b": 2}], [{"axb": 1}]),
    (dict[UUID, int], [{ID: 1}], [{"a": 1}]),
    (dict[Annotated[str, Field(min_length=2)], int], [{"ab": 1}], [{"a": 1}]),
    (tuple[int, datetime.date], [[1, "2024-02-29"]], [[1]]),
    (Dog, [{"kind": "dog", "friends": [{"kind": "cat"}, {"kind": "dog"}]}], [{"kind": "cat"}]),
    (Branch, [{"kind": "branch", "child": {"kind": "leaf"}}], [{"kind": "branch", "child": {}}]),
    (datetime.time, ["09:30:00Z", "09:30:00.123456789+01:00"], ["09:30:00.0000000000Z"]),
    (datetime.datetime, ["2024-03-01T10:00:00.5Z"], ["2024-03-01T10:00:00.0000000000Z"]),
    (decimal.Decimal, [1.5, "-1.50"], [None]),
    (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5", ".5"], ["", "-", "+."]),
    (
        string(r"^(?!\.)(?!.*\.\.)([a-z_.]*)[a-z]@([a-z]+\.)+[a-z]{2,}$", format="email"),
        ["a.b@c.de"],
        [".a@c.de", "a..b@c.de"],
    ),
    ({"anyOf": [{"not": {}}, {"type": "null"}]}, [None], [1]),
    ({"type": "object", "properties": {"a": {"not": {}}}}, [{"b": 1}], [{"a": 1}]),
    ({"type": "integer", "format": "int64", "maximum": 2**63 - 1}, [2**63 - 1], [2**63]),
    ({"enum": [10**30, 2**60]}, [10**30, 2**60], [10**30 + 1]),
    ({"type": "string", "maxLength": 2**53 - 1}, ["a"], [1]),
    ({"properties": {"format": {"const": {"format": "x"}}}}, [{"format": {"format": "x"}}], []),
]


@pytest.mark.parametrize(("schema", "allowed", "barred"), ENFORCED, ids=lambda v: str(v)[:30])
def test_ordinary_schemas_are_enforced(no_trial, schema, allowed, barred):
    grammar = compiled(schema)
    assert grammar.unenforced == ()
    assert [value for value in allowed + barred if can_write(grammar, value)] == allowed


@pytest.mark.parametrize(
    "kind", [pydantic.UUID4, pydantic.IPvAnyInterface, dict[Colour, bool], pydantic.Base64Bytes]
)
def test_random_replies_validate(no_trial, kind):
    grammar, adapter, random = compiled(kind), TypeAdapter(kind), np.random.default_rng(0)
    for _ in range(20):
        state, tokens = grammar.start(), []
        while EOS not in tokens:
            tokens.append(int(random.choice(np.flatnonzero(state.allowed(())))))
            state.push(tokens[-1])
        adapter.validate_json(bytes(tokens[:-1]))
        jsonschema.validate(json.loads(bytes(tokens[:-1])), adapter.json_schema())


@pytest.mark.parametrize(
    ("schema", "allowed", "named"),
    [
        (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], [-(2**63), 2**63 - 1], "minimum"),
        (Annotated[int, Field(ge=0, le=2**64 - 1)], [2**64 - 1], "maximum"),
        (Annotated[int, Field(le=2**53 + 1)], [2**53 + 1], "maximum"),
        (Annotated[float, Field(ge=-3.4e38, le=3.4e38)], [-1.5, 1e30], "minimum"),
        (set[int], [[1, 2]], "uniqueItems"),
        (dict[Annotated[str, Field(pattern="^a", max_length=2)], int], [{"a": 1}], "propertyNames"),
        (ipaddress.IPv4Network, ["10.0.0.0/8"], "ipv4network"),
        (pydantic.Json[int], ["1"], "contentSchema"),
        (string(r"^(?=.*[(\d])(?!(a|b)$)\b\w+$"), ["a1"], "pattern"),
        ({"x-guidance": {"lenient": True}, "contains": {}}, [[1]], "contains"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_enforced_is_named(no_trial, schema, allowed, named):
    grammar = compiled(schema)
    assert named in " ".join(grammar.unenforced)
    assert all(can_write(grammar, value) for value in allowed)


@pytest.mark.parametrize(
    "schema", [{"const": 2**53 + 1}, {"enum": [[-(2**63)]]}, {"type": "integer", "minimum": 10**30}]
)
def test_numbers_that_would_be_written_wrongly_are_refused(schema):
    with pytest.raises(RequestError, match=r"digits|64 bits"):
        compiled(schema)


def test_one_of_is_not_loosened_where_its_branches_overlap(no_trial):
    cat = Cat.model_json_schema()
    with pytest.raises(RequestError, match="oneOf"):
        compiled({"oneOf": [cat, cat | {"required": ["kind", "name"]}]})


def test_json_schema_without_a_schema_is_any_object():
    grammar = compile_format(LEXICON, {"type": "json_schema", "json_schema": {"name": "x"}}, [EOS])
    assert can_write(grammar, {"a": [1]}) and not can_write(grammar, 1)
    with pytest.raises(RequestError, match="wrong place"):
        compile_format(LEXICON, {"type": "json_schema", "json_schema": {"type": "integer"}}, [EOS])


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("text", ["a<think>b", "<think>", "ok <|im_end|> </s>雨"])
def test_a_string_may_hold_the_text_of_any_added_token(request, sentencepiece, text):
    tokenizer = request.getfixturevalue("llama_tokenizer") if sentencepiece else byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    codec, eos = Codec(tokenizer, "model", None, {}), 2 if sentencepiece else EOS
    lexicon = Lexicon(codec, codec.tokenizer.get_vocab_size())
    state, tokens = compiled({"const": text}, lexicon, eos).start(), []
    while eos not in tokens:
        tokens.append(int(np.flatnonzero(state.allowed(()))[-1]))
        state.push(tokens[-1])
    assert json.loads(codec.decode(tokens)) == text

    quote = tokenizer.token_to_id("<0x22>" if sentencepiece else '"')
    inside = compiled({"type": "string"}, lexicon, eos).start().allowed([quote])
    assert inside[codec.token_id("<think>")] and not inside[list(codec.special_ids)].any()


@pytest.mark.slow
def test_costly_schemas_are_refused_under_an_address_cap():
    script = """
import json, resource, sys
from forerun.errors import RequestError
from tests.grammar.compiling import compile_format, lexicon_of
from tests.tiny import byte_tokenizer

resource.setrlimit(resource.RLIMIT_AS, (3_500_000_000, 3_500_000_000))
lexicon = lexicon_of(byte_tokenizer(), 259)
for schema in json.load(sys.stdin):
    try:
        compile_format(lexicon, {"type": "json_object", "schema": schema}, [258])
    except RequestError as error:
        print(error)
"""
    late = string("^z{9}(y" + "a?" * 20_000 + ")?$")  # compiles quickly, and then a mask does not
    crash = {"$ref": "#/hidden", "hidden": {"const": -(2**63)}}  # overflows llguidance's stack
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=json.dumps([string("a?" * 40_000), late, patterns_at_once(1500), crash]),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
    )
    lines = done.stdout.splitlines()
    assert done.returncode == 0 and len(lines) == 4, done.stderr
    assert "40000 repeats" in lines[0] and "repeats" in lines[1] and "256 MiB" in lines[2]


def test_a_trial_ends_with_its_request():
    others, children = set(psutil.Process().children()), set()

    def check_cancelled():
        children.update(set(psutil.Process().children()) - others)
        raise RequestError("cancelled")

    with pytest.raises(RequestError, match="cancelled"):
        compiled(patterns_at_once(30), check_cancelled=check_cancelled)
    assert children and not any(child.is_running() for child in children)


def test_only_a_new_schema_gets_a_trial(monkeypatch):
    tried, real = [], trial._run
    monkeypatch.setattr(trial, "_run", lambda *a: tried.append(a) or real(*a))
    for schema in ({"type": "object"}, string("^once$"), string("^once$")):
        compiled(schema)
    assert len(tried) == 1 and "once" in tried[0][1]


def test_a_reply_whose_masks_stay_slow_is_ended(monkeypatch):
    state = compiled({"type": "string"}).start()
    state.push(ord('"'))
    monkeypatch.setattr(grammars, "thread_time", itertools.count(step=0.1).__next__)
    with pytest.raises(RequestError, match="25 ms a token"):
        for _ in range(40):
            state.allowed(())
            state.push(ord("a"))


def test_a_schema_under_another_key_is_refused(no_trial):
    wrapper = {"name": "a", "parameters": {"type": "boolean"}}
    with pytest.raises(RequestError, match="wrong place"):
        compile_format(LEXICON, {"type": "json_schema", "json_schema": wrapper}, [EOS])


def test_the_fault_in_a_pattern_is_named(no_trial):
    with pytest.raises(RequestError, match=r"regex parse error: .*repetition"):
        compiled(string("^{.*}$"))
