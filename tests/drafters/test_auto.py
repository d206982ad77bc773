"""What `--draft auto` picks."""

import logging

import pytest

import forerun
from forerun.loading import drafters as draft_sources
from tests.cases import slow_after
from tests.drafting import outcome
from tests.tiny import make_checkpoint
from tests.vocabularies import metaspace


@pytest.fixture
def general(tmp_path, monkeypatch):
    """A general draft with another tokenizer, for targets of any size."""
    folder = str(make_checkpoint(tmp_path / "general", tokenizer=metaspace()))
    monkeypatch.setattr(draft_sources, "GENERAL_DRAFT", folder)
    monkeypatch.setattr(draft_sources, "GENERAL_FROM_BYTES", 1)
    return folder


def picked(caplog, target, **settings):
    """The drafters that the start line names, and the notices before it."""
    with forerun.load(target, draft="none", threads=1, **settings) as engine:
        plain = engine.generate("Hello", max_tokens=12, temperature=0)
    caplog.clear()
    with (
        caplog.at_level(logging.INFO, "forerun"),
        forerun.load(target, gamma=2, threads=1, **settings) as engine,
    ):
        assert outcome(engine.generate("Hello", max_tokens=12, temperature=0)) == outcome(plain)
    *notices, start = (line for line in caplog.messages if "sampling settings" not in line)
    return start.partition("draft: ")[2].split(" + "), notices


@pytest.mark.parametrize("backend", slow_after(1, ["native", "torch"]))
def test_without_a_sibling_it_takes_the_general_draft(tiny_target, general, caplog, backend):
    drafters, notices = picked(caplog, tiny_target, backend=backend)
    assert drafters == [f"{general} (f32, another tokenizer)", "lookup"]
    assert not notices


def test_a_small_target_gets_no_draft_model(tiny_target, general, monkeypatch, caplog):
    monkeypatch.setattr(draft_sources, "GENERAL_FROM_BYTES", 10**7)
    assert picked(caplog, tiny_target) == (["lookup", "recycle"], [])


def test_the_sibling_goes_first(tiny_target, tiny_draft, general, monkeypatch, caplog):
    monkeypatch.setattr(draft_sources, "sibling", lambda *_: str(tiny_draft))
    assert picked(caplog, tiny_target) == ([f"{tiny_draft} (f32)", "lookup"], [])


def test_the_general_draft_stands_in_for_a_gated_sibling(tiny_target, general, monkeypatch, caplog):
    monkeypatch.setattr(draft_sources, "sibling", lambda *_: "/no/such/draft")
    (first, *_), (notice,) = picked(caplog, tiny_target)
    assert first.startswith(general)
    assert "without the draft /no/such/draft" in notice


def test_offline_it_goes_on_with_what_needs_no_download(tiny_target, monkeypatch, caplog):
    monkeypatch.setattr(draft_sources, "GENERAL_FROM_BYTES", 1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(draft_sources, "GENERAL_DRAFT", "example/never-downloaded")
    drafters, (notice,) = picked(caplog, tiny_target)
    assert drafters == ["lookup", "recycle"]
    assert "without the draft example/never-downloaded" in notice
