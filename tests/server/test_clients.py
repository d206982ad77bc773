"""The habits of other servers' clients, and the finer points of OpenAI's specification."""

import json
import random

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from tokenizers import Tokenizer, decoders, models, processors

from forerun.engine.results import TokenLogprob
from forerun.requests.request import Request
from forerun.sampling.params import SamplingParams
from forerun.server.apis.chat import Alignment
from forerun.server.exchange import json_blocks
from forerun.server.protocol import to_json
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.detokenizer import TextStream
from tests.server.harness import CHAT, ENDLESS, EOS, HELLO, serve
from tests.tiny import byte_tokenizer, edit_json, make_checkpoint

WARNING = "x-forerun-warning"
BOS = "<|endoftext|>"


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    """Its tokenizer puts a BOS token before a text."""
    folder, tokenizer = tmp_path_factory.mktemp("bos"), byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
    )
    model = make_checkpoint(folder / "model", tokenizer=tokenizer)
    edit_json(model / "tokenizer_config.json", bos_token=BOS)
    with serve(folder, model, "--draft", "none") as server:
        yield server


def warnings_for(server, path=CHAT, **fields):
    prompt = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
    status, headers, body = server.fetch("POST", path, {**prompt, "max_tokens": 2, **fields})
    assert status == 200, body
    return headers.get_all(WARNING, [])


def joined(entries):
    return b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")


def test_a_seed_of_minus_one_is_no_seed(server):
    assert len({server.text(temperature=1, seed=-1, **ENDLESS) for _ in range(5)}) == 5
    assert len({server.text(temperature=1, seed=-2, **ENDLESS) for _ in range(2)}) == 1


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_each_spelling_limits_a_reply_and_minus_one_does_not(plain, name):
    def usage(value):
        return plain.complete("a" * 450, max_tokens=None, extra_body={name: value}, **ENDLESS).usage

    assert (usage(3).completion_tokens, usage(-1).total_tokens) == (3, 512)


def test_repeat_penalty_is_repetition_penalty(server):
    ours, theirs, none = (
        server.text(max_tokens=60, extra_body=fields)
        for fields in ({"repetition_penalty": 1.9}, {"repeat_penalty": 1.9}, {})
    )
    assert ours == theirs != none


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}])
def test_the_final_message_is_continued(server, fields):
    text = server.text()
    begun = [*HELLO, {"role": "assistant", "content": text[:10]}]
    fields = {"continue_final_message": True, **fields}
    assert server.text(begun, max_tokens=14, extra_body=fields) == text[10:]


def test_add_special_tokens_is_honoured_and_no_second_bos_is_added(with_bos):
    def size(**fields):
        return with_bos.complete("ab", max_tokens=1, extra_body=fields).usage.prompt_tokens

    assert (size(), size(add_special_tokens=True), size(add_special_tokens=False)) == (3, 3, 2)
    assert with_bos.complete(BOS + "ab", max_tokens=1).usage.prompt_tokens == 3


def test_older_roles_refusal_parts_and_a_format_without_a_schema_are_served(server):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    said = {"role": "assistant", "content": "No."}
    assert server.text([*HELLO, refused, *HELLO]) == server.text([*HELLO, said, *HELLO])
    short, long = (
        server.chat([*HELLO, {"role": "function", "name": "f", "content": text}]).usage
        for text in ("1", "1234")
    )
    assert long.prompt_tokens == short.prompt_tokens + 3
    unspecified = {"type": "json_schema", "json_schema": {"name": "anything"}}
    bias = {str(ord(char)): 6 for char in '"}]'}
    json.loads(server.text(response_format=unspecified, max_tokens=400, logit_bias=bias))


def test_a_stream_opens_each_choice_with_only_its_role(server):
    fields = {"model": "any", "messages": HELLO, "max_tokens": 9, "n": 2, "logprobs": True}
    with server.client.chat.completions.stream(**fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot.choices
    for index, chunk in enumerate(chunks[:2]):
        (choice,) = chunk.choices
        assert (choice.index, choice.logprobs) == (index, None)
        assert choice.delta.to_dict() == {"role": "assistant", "content": "", "refusal": None}
    whole = server.chat(**fields).choices
    assert [c.logprobs.content for c in streamed] == [c.logprobs.content for c in whole]


def test_logprobs_join_to_the_content_however_it_ends(server):
    text = server.text()
    noise = {str(token): 12 for token in (0xC3, 0xA9, 0xE9, 0x80, 256)}
    for fields in (
        {"stop": text[10:13]},
        {"stop": text[10:13] + "\t"},  # held back, and then released
        {"logit_bias": {str(EOS): 100}},
        {"logit_bias": {**noise, str(EOS): 10}, "temperature": 1, "seed": 1, "max_tokens": 99},
    ):
        (choice,) = server.chat(logprobs=True, **fields).choices
        assert joined(choice.logprobs.content) == choice.message.content
        pieces = [c.choices[0].logprobs for c in server.chat(logprobs=True, stream=True, **fields)]
        assert [e for piece in pieces if piece for e in piece.content] == choice.logprobs.content


def test_tokens_are_cut_to_the_text_whatever_the_stops_and_the_bytes():
    words = ["▁a", "▁", "ab", "bab", "é", "\ufffd", "<0xC3>", "<0xA9>", "<0xF0>", "<0x9F>", "</s>"]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(["</s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    codec, dice = Codec(tokenizer, "words", None, {}), random.Random(0)
    for _ in range(500):
        stops = dice.sample(["ba", "b a", "é", "a\ufffd", "b</s>", "  "], dice.randint(0, 2))
        context = dice.choice([(), (2,)])
        request = Request(
            prompt_ids=(2,),
            max_tokens=12,
            sampling=SamplingParams(),
            eos_ids=frozenset(),
            continues_text=bool(context),
        )
        stream, alignment = TextStream(codec, stops, context), Alignment(request, codec)
        text, settled = "", []
        for token in dice.choices(range(len(words)), k=12):
            text += (new := stream.push(token))
            entry = TokenLogprob(token_id=token, text="", logprob=0)
            settled += alignment.advance([entry], new, last=False)
            if stream.stopped:
                break
        text += (new := stream.flush())
        settled += alignment.advance([], new, last=True)
        assert b"".join(piece for _, piece in settled).decode(errors="replace") == text


def test_json_in_blocks_is_the_same_json():
    def value(kind):
        return {"a": [{}, [], {"é\n": kind({"n": [n]} for n in range(20_000))}], "b": kind(())}

    blocks, more = zip(*json_blocks(value(iter)), strict=True)
    assert b"".join(blocks) == to_json(value(iter)) and json.loads(b"".join(blocks)) == value(list)
    assert len(blocks) > 2 and more == (*[True] * (len(blocks) - 1), False)


def test_refusal_is_present_and_null(server):
    _, _, body = server.fetch("POST", CHAT, {"messages": HELLO, "max_tokens": 2, "logprobs": True})
    (choice,) = json.loads(body)["choices"]
    assert choice["message"]["refusal"] is None and choice["logprobs"]["refusal"] is None


def test_a_field_without_effect_is_named(server):
    assert warnings_for(server, model="any", tools=[], seed=1, n_predict=2, colour=None) == []
    for stream in (False, True):
        assert warnings_for(server, colour=1, stream=stream) == ["ignored fields: colour"]
    assert warnings_for(server, n_predict=9) == ["ignored fields: n_predict"]
    assert warnings_for(server, "/v1/completions", top_logprobs=2, messages=HELLO) == [
        "ignored fields: top_logprobs, messages"
    ]
    nested = {"stream_options": {"a": 1}, "prediction": {"type": "content", "content": "", "b": 1}}
    assert warnings_for(server, **nested) == ["ignored fields: stream_options.a, prediction.b"]


def test_each_of_openais_fields_is_used_or_named(server):
    used = {"model", "messages"}  # nothing else may take a value that makes no sense
    for name in CompletionCreateParamsStreaming.__annotations__.keys() - used:
        status, headers, body = server.fetch(
            "POST", CHAT, {"messages": HELLO, "max_tokens": 1, name: [[]]}
        )
        assert name in (headers.get(WARNING, "") if status == 200 else body.decode()), name


def test_a_clients_field_names_stay_text_and_cannot_fill_the_log(with_bos):
    (line,) = warnings_for(with_bos, **{"a\r\nSet-Cookie: \x1b[2Jé": 1, "z" * 9999: 1})
    assert line == r"ignored fields: a\r\nSet-Cookie: \x1b[2J\xe9, " + "z" * 48 + "..."
    for turn in range(5):
        (line,) = warnings_for(with_bos, **{f"f{turn}_{i}": 1 for i in range(1000)})
        assert line.endswith(f"f{turn}_31 and more")
    log = with_bos.log.read_text()
    assert "f0_0" in log and "f0_20" not in log and "f1_" not in log and "\x1b" not in log
