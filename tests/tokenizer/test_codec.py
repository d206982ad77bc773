import json

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

from forerun.checkpoint.source import open_checkpoint
from forerun.errors import ForerunError, RequestError
from forerun.tokenizer.codec import Codec
from tests.chats import encode_chat
from tests.tiny import byte_tokenizer, edit_json, letter_tokenizer, make_checkpoint, write_json

TEXTS = [
    "雨の東京 ok 🌧️ 終",
    " ok  ok\n\n\tok ",
    "<s>ok</s> ok<|im_end|>ok",
    "in 2024, pay $1,250",
    "",
]
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": TEXTS[0]},
    {"role": "assistant", "content": "ok"},
    {"role": "user", "content": "ok?"},
]
WITH_BOS = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content + eos_token }}{% endfor %}"
)


def assert_as_in_transformers(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    for codec in (Codec.from_folder(folder, "model"), Codec.from_transformers(theirs, "model")):
        assert (codec.tokenizer.get_vocab_size(), codec.eos_id) == (
            len(theirs),
            theirs.eos_token_id,
        )
        for text in TEXTS:
            assert codec.encode(text) == theirs.encode(text, add_special_tokens=False)
            assert codec.opened([]) + codec.encode(text) == (ids := theirs.encode(text))
            assert codec.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
        for chat in (CHAT, CHAT[1:2]):
            expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert encode_chat(codec, chat, None) == expected


def test_a_real_tokenizer(small_model):
    assert_as_in_transformers(open_checkpoint(small_model).folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"legacy": True},
        {"legacy": False, "add_bos_token": True},
        {"add_bos_token": False},
        {"add_prefix_space": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_one_bos_when_template_and_tokenizer_both_add_it(
    tmp_path, llama_tokenizer, model_type, settings
):
    make_checkpoint(tmp_path, model_type=model_type, tokenizer=llama_tokenizer)
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": WITH_BOS,
    }
    write_json(tmp_path / "tokenizer_config.json", config | settings)
    ids = encode_chat(Codec.from_folder(tmp_path, "model"), CHAT, {})
    assert ids[0] == 1 and ids.count(1) == 1
    assert_as_in_transformers(tmp_path)


def test_bos_and_eos_that_the_tokenizer_config_leaves_to_its_class(tmp_path, llama_tokenizer):
    make_checkpoint(tmp_path, tokenizer=llama_tokenizer, bos_token_id=1, eos_token_id=2)
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": WITH_BOS}
    write_json(tmp_path / "tokenizer_config.json", config)
    assert_as_in_transformers(tmp_path)


def test_a_tokenizer_that_would_panic_is_refused_at_load(tmp_path, llama_tokenizer):
    path = make_checkpoint(tmp_path, tokenizer=llama_tokenizer) / "tokenizer.json"
    processor = json.loads(path.read_bytes())["post_processor"]
    edit_json(path, post_processor=processor | {"special_tokens": {}})
    with pytest.raises(ForerunError, match=r"tokenizer\.json is damaged"):
        Codec.from_folder(tmp_path, "model")


def test_tokens_listed_only_in_the_config(tmp_path):
    make_checkpoint(tmp_path, tokenizer=byte_tokenizer([]), vocab_size=259)
    listed = {
        "257": {"content": "<|im_end|>", "special": True, "normalized": False},
        "256": {"content": "<|im_start|>", "special": True, "normalized": False},
        "258": {"content": "東京", "special": False},
    }
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    assert Codec.from_folder(tmp_path, "model").token_id("<|im_end|>") == 257
    assert_as_in_transformers(tmp_path)


def test_the_older_special_tokens_map(tmp_path):
    make_checkpoint(tmp_path)
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}})
    assert Codec.from_folder(tmp_path, "model").eos_id == 258
    assert_as_in_transformers(tmp_path)


def test_truncation_and_padding_left_from_training_are_ignored(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=16)
    make_checkpoint(tmp_path, tokenizer=tokenizer)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    before = theirs.backend_tokenizer.to_str()
    for codec in (Codec.from_folder(tmp_path, "model"), Codec.from_transformers(theirs, "model")):
        assert codec.opened(codec.encode("abcdefgh")) == list(b"abcdefgh")
    assert json.loads(before)["truncation"]["max_length"] == 4
    assert theirs.backend_tokenizer.to_str() == before


def test_a_long_text_encodes_like_a_short_one(any_codec):
    text = TEXTS[2] * 400
    expected = any_codec.tokenizer.encode(text, add_special_tokens=False).ids
    assert any_codec.encode(text) == expected


def test_token_bytes_join_to_the_text(any_codec):
    prompt = any_codec.encode("a")
    ids = any_codec.encode(f"a {TEXTS[0]}")[len(prompt) :]
    assert b"".join(map(any_codec.token_bytes, ids)) == f" {TEXTS[0]}".encode()


def test_a_byte_token_after_a_character_spelled_in_bytes(any_codec):
    assert any_codec.decode(any_codec.encode("雨\n")) == "雨\n"


def test_token_text(tiny_target):
    codec = Codec.from_folder(tiny_target, "model")
    assert [codec.token_text(i) for i in (32, 0xE9, 258, 259)] == [" ", "\ufffd", "<|im_end|>", ""]


def test_bad_text_is_the_requests_fault(any_codec):
    with pytest.raises(RequestError, match=r"U\+D83D"):
        any_codec.encode("a\ud83d")


def test_a_draft_may_differ_in_special_tokens():
    target = Codec(byte_tokenizer(), "target", None, {})
    for special in ([], ["<a>"], ["<a>", "<b>", "<c>", "<d>"]):
        draft = Codec(byte_tokenizer(special), "draft", None, {})
        assert target.first_difference(draft) is draft.first_difference(target) is None


@pytest.mark.parametrize("vocab", [{"a": 0, "c": 1, "b": 2}, {"a": 0, "b": 1}], ids=str)
def test_another_vocabulary_is_noticed_even_at_the_same_size(vocab):
    target = Codec(letter_tokenizer(3), "big/target", None, {})
    draft = Codec(Tokenizer(models.BPE(vocab, [])), "small/draft", None, {})
    assert target.first_difference(draft) == 1 + ("c" not in vocab)


@pytest.mark.parametrize(
    "changes",
    [
        {"added_tokens_decoder": [1]},
        {"added_tokens_decoder": {"x": {"content": "y"}}},
        {"additional_special_tokens": 5},
        {"chat_template": 5},
        {"chat_template": [{"name": "tool_use", "template": "x"}]},
        {"eos_token": "\ud83d"},
    ],
    ids=ascii,
)
def test_a_malformed_tokenizer_config_is_refused(tmp_path, changes):
    write_json(tmp_path / "added_tokens.json", {"<new>": 259})
    edit_json(make_checkpoint(tmp_path) / "tokenizer_config.json", **changes)
    with pytest.raises(ForerunError, match="my/model"):
        Codec.from_folder(tmp_path, "my/model")


def test_something_that_is_no_tokenizer_is_refused():
    with pytest.raises(ForerunError, match="AutoTokenizer"):
        Codec.from_transformers(object(), "model")
