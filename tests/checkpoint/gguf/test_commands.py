"""GGUF files as target and as draft, in Python and in each command."""

import json
import logging
import subprocess
import sys

import pytest

import forerun
from forerun.checkpoint import store
from forerun.checkpoint.gguf import reader
from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.siblings import sibling
from forerun.loading import drafters
from tests.cli.terminal import call, refusal
from tests.drafting import assert_all_origins, finish, outcome
from tests.server.harness import HELLO, serve
from tests.tiny import DRAFT_NOISE, make_checkpoint
from tests.tiny_gguf import convert, make_original
from tests.vocabularies import metaspace

MODES = [{"max_tokens": 100}, {"max_tokens": 100, "temperature": 0.5, "top_p": 0.9, "seed": 3}]


def mixed(name):
    return "Q5_0" if "ffn_up" in name else "Q8_0" if "attn_v" in name else "Q5_1"


@pytest.fixture(scope="module")
def target(tiny_target, tmp_path_factory):
    return convert(tiny_target, tmp_path_factory.mktemp("gguf") / "target.gguf", mixed)


@pytest.fixture(scope="module")
def draft(tiny_draft, tmp_path_factory):
    return convert(tiny_draft, tmp_path_factory.mktemp("gguf") / "draft.gguf", "Q8_0")


def reply(model, **options):
    with forerun.load(model, draft="none", threads=1) as engine:
        return engine.generate(HELLO, **options)


@pytest.mark.parametrize(
    ("model", "helper"), [("target", "draft"), ("target", "tiny_draft"), ("tiny_target", "draft")]
)
def test_greedy_and_seeded_text_equal_plain(request, caplog, model, helper):
    model, helper = map(request.getfixturevalue, (model, helper))
    with (
        caplog.at_level(logging.INFO, "forerun"),
        forerun.load(model, draft=helper, gamma=3, threads=1) as engine,
    ):
        events = [finish(engine, HELLO, **mode) for mode in MODES]
    assert "another tokenizer" not in caplog.text
    assert_all_origins(*events)
    assert [outcome(e.reply) for e in events] == [outcome(reply(model, **mode)) for mode in MODES]


def test_auto_takes_the_general_draft_across_tokenizers(target, tmp_path, monkeypatch, caplog):
    general = str(make_checkpoint(tmp_path, tokenizer=metaspace(), noise=DRAFT_NOISE))
    monkeypatch.setattr(drafters, "GENERAL_DRAFT", general)
    monkeypatch.setattr(drafters, "GENERAL_FROM_BYTES", 1)
    with caplog.at_level(logging.INFO, "forerun"), forerun.load(target, gamma=2) as engine:
        assert outcome(engine.generate(HELLO, max_tokens=20)) == outcome(
            reply(target, max_tokens=20)
        )
    assert f"draft: {general} (f32, another tokenizer) + lookup\n" in caplog.text


@pytest.mark.parametrize(
    ("name", "eos", "expected"),
    [
        ("Qwen2.5 7B Instruct", 151_645, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("Qwen2.5 7B", 151_643, "Qwen/Qwen2.5-0.5B"),
        ("Qwen2.5 Coder 7B Instruct", 151_645, "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
    ],
)
def test_a_blob_finds_its_sibling_by_the_name_inside(tmp_path, name, eos, expected):
    metadata = {"general.name": name, "tokenizer.ggml.eos_token_id": eos}
    metadata |= {"qwen2.embedding_length": 3584, "qwen2.feed_forward_length": 18_944}
    metadata |= {"qwen2.block_count": 28, "qwen2.attention.key_length": 16}
    folder = make_checkpoint(tmp_path, model_type="qwen2")
    blob = open_checkpoint(convert(folder, tmp_path / "sha256-0a", metadata=metadata))
    assert sibling(blob.config, {"<|im_start|>": 151_644}.get, blob.name) == expected


def test_sampling_defaults_and_eos_come_from_the_file(tmp_path):
    stop = ord("e")
    config = {
        "do_sample": True,
        "temperature": 0.6,
        "top_p": 0.95,
        "top_k": 20,
        "eos_token_id": stop,
    }
    folder = make_checkpoint(tmp_path, generation_config=config | {"repetition_penalty": 1.1})
    given = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "penalty_repeat": 1.1}
    metadata = {f"general.sampling.{key}": value for key, value in given.items()}
    path = convert(
        folder, tmp_path / "m.gguf", metadata=metadata | {"tokenizer.ggml.eos_token_id": stop}
    )
    replies = [reply(path, seed=seed, max_tokens=200) for seed in range(3)]
    assert list(map(outcome, replies)) == [
        outcome(reply(folder, seed=s, max_tokens=200)) for s in range(3)
    ]
    assert len({each.text for each in replies}) == 3
    assert "stop" in {each.finish_reason for each in replies}


@pytest.mark.parametrize(
    ("family", "name", "expected"),
    [
        ("smollm3", None, {"temperature": 0.6, "top_p": 0.95}),
        ("qwen3", "Qwen3 4B", {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ("qwen3", "Qwen3 4B Instruct 2507", {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
        ("llama", "DeepSeek R1 Distill Llama 8B", {"temperature": 0.6, "top_p": 0.95}),
        ("qwen3", "Qwen3 4B Base", {}),
        ("llama", "SmolLM2 1.7B Instruct", {}),
    ],
)
@pytest.mark.slow
def test_a_file_that_lost_its_sampling_gets_its_familys(tmp_path, caplog, family, name, expected):
    def text(model, **options):
        return reply(model, max_tokens=40, **options).text

    folder = make_original(tmp_path, family)
    path = convert(folder, tmp_path / "m.gguf", metadata={"general.name": name})
    with caplog.at_level(logging.INFO, "forerun"):
        assert text(path, seed=1) == text(folder, seed=1, **expected)
    assert ("published ones apply" in caplog.text) == bool(expected)
    assert all(f"{key} {value}" in caplog.text for key, value in expected.items())
    assert text(path, temperature=0) == text(folder)


def test_a_second_start_parses_nothing_and_says_nothing_of_the_disk(
    target, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path))
    monkeypatch.setattr(store, "MIN_BYTES", 0)
    with caplog.at_level(logging.INFO, "forerun"):
        first = reply(target, max_tokens=9)
        monkeypatch.setattr(reader, "read", None)
        monkeypatch.setitem(sys.modules, "gguf", None)  # which is slow to import
        assert outcome(reply(target, max_tokens=9)) == outcome(first)
    assert caplog.text.count("GB of disk; FORERUN_CACHE=off does without") == 1


def test_a_file_that_has_changed_is_parsed_again(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "kept"))
    monkeypatch.setattr(store, "MIN_BYTES", 0)
    for pre, context in (("gpt-2", 100), ("qwen2", 200)):
        metadata = {"llama.context_length": context, "tokenizer.ggml.pre": pre}
        checkpoint = open_checkpoint(convert(tiny_target, tmp_path / "m.gguf", metadata=metadata))
        assert checkpoint.spec.context == context
        assert (checkpoint.codec().tokenizer.normalizer is None) == (pre == "gpt-2")


def test_it_needs_no_torch(target):
    script = (
        f"import sys, forerun; forerun.load({str(target)!r}).generate('Hi', max_tokens=2); "
        "print('torch' in sys.modules, 'transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False"] * 2


@pytest.mark.slow
def test_serve(target, draft, tmp_path):
    with serve(tmp_path, target, "--draft", draft) as server:
        assert server.text(max_tokens=20) == reply(target, max_tokens=20).text


def test_bench_verify_and_theory(capsys, target, draft):
    flags = "--model", target, "--draft", draft, "--threads", 1, "--json"
    bench = call(capsys, "bench", *flags, "--max-tokens", 4, "--no-pass-costs")
    assert bench.status == 0 and '"dtype": "q5_1"' in bench.out
    assert call(capsys, "verify", *flags, "--samples", 100).status == 0
    theory = json.loads(call(capsys, "theory", "--model", target, "--json").out)
    stored = sum(tensor.nbytes for tensor in open_checkpoint(target).weights().values())
    assert theory["memory"]["weight_bytes"] == pytest.approx(stored)


def test_a_quantised_target_has_no_cheaper_copy(capsys, target):
    result = call(capsys, "generate", "--model", target, "--draft", "quantized", "Hi")
    assert "quantised already" in refusal(result)


@pytest.fixture
def train(capsys, target, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(f"prompt {i}" for i in range(20)))
    flags = "--model", target, "--prompts", prompts, "--data", tmp_path / "replies", "--epochs", 1
    return lambda method, *more: call(
        capsys, "train", method, *flags, "--out", tmp_path / "out", "--max-tokens", 16, *more
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["distill", "medusa"])
def test_a_drafter_trained_for_the_file_serves_the_original_too(
    train, target, tiny_target, tiny_draft, tmp_path, method
):
    assert train(method, *(["--draft", tiny_draft] if method == "distill" else [])).status == 0
    for model in (target, tiny_target):
        with forerun.load(model, draft=tmp_path / "out", gamma=2, threads=1) as engine:
            drafted = engine.generate(HELLO, max_tokens=20)
        assert drafted.stats.drafted > 0
        assert outcome(drafted) == outcome(reply(model, max_tokens=20))


def test_the_file_itself_cannot_be_trained(train, draft):
    assert "cannot be trained" in refusal(train("distill", "--draft", draft))
