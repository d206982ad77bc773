"""`forerun cache`, and which commands use the prompts on disk."""

import json

import pytest

from forerun.checkpoint import store
from tests.cli.terminal import call, refusal
from tests.engine.restarts import total

PROMPT = "Name a river. " * 22


@pytest.fixture
def flags(tiny_target):
    return ["--model", tiny_target, "--draft", "lookup", "--threads", 1, "--max-tokens", 4]


def cached(capsys, *flags):
    result = call(capsys, "generate", PROMPT, "--json", *flags)
    return json.loads(result.out)["stats"]["cached_tokens"]


def test_generate_says_once_that_it_keeps_a_prompt_and_then_reuses_it(capsys, vault, flags):
    first, second = (call(capsys, "generate", PROMPT, *flags) for _ in "ab")
    assert first.out == second.out
    assert str(vault.folder) in first.err and str(vault.folder) not in second.err
    assert cached(capsys, *flags) > len(PROMPT)
    assert cached(capsys, *flags, "--no-share-prefixes") == 0


def test_it_shows_and_clears_both_kinds_and_nothing_else(capsys, vault, flags, monkeypatch):
    def sizes():
        shown = json.loads(call(capsys, "cache", "--json").out)
        return shown["packed_weights"]["bytes"], shown["prompts"]["bytes"]

    assert sizes() == (0, 0) and call(capsys, "cache", "--clear").status == 0
    assert not vault.folder.parent.exists()
    monkeypatch.setattr(store, "MIN_BYTES", 0)
    cached(capsys, *flags)
    (packed,) = vault.folder.parent.glob("*.packed")
    assert sizes() == (packed.stat().st_size, total(vault)) and total(vault)
    (own := vault.folder / "notes.txt").write_text("mine")
    monkeypatch.setenv("FORERUN_PROMPT_CACHE", "off")
    assert "off" in call(capsys, "cache").out.split()
    assert "removed" in call(capsys, "cache", "--clear").err
    assert sizes() == (0, 0) and own.exists()


def test_with_no_folder_it_says_how_to_find_the_old_one(capsys):
    shown = call(capsys, "cache")
    assert shown.status == 0 and "unset FORERUN_CACHE" in shown.err
    assert "unset FORERUN_CACHE" in refusal(call(capsys, "cache", "--clear"))


def test_bench_and_verify_neither_read_nor_write(capsys, vault, flags, tmp_path):
    cached(capsys, *flags)
    before = vault.files()
    (prompts := tmp_path / "prompts.txt").write_text(f"{PROMPT}Why?\n")
    bench = call(capsys, "bench", "--prompts", prompts, "--no-pass-costs", "--json", *flags)
    verify = call(capsys, "verify", PROMPT, "--samples", 100, "--json", *flags[:-2])
    assert json.loads(bench.out) and json.loads(verify.out)
    assert vault.files() == before  # a file that is read counts as used, which changes its time
