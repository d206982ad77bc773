"""A reply that ends by itself fits its schema, even the parts that no grammar can enforce."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import forerun
from forerun.grammar import trial
from tests.scripted import make_scripted
from tests.tiny import CHATML

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
HAS_DIGIT = {"type": "string", "pattern": r"^(?=.*\d)\w+$"}
POINTER = {"type": "string", "format": "json-pointer"}
HELD = {"type": "json_schema", "json_schema": {"schema": UNIQUE}}
REPLIES = {"A": "[1, 2]", "B": "[1, 1]", "C": '"a1"', "D": '"ab"', "E": '"/a"'}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    script = {f"{cue}<|im_end|>\n<|im_start|>assistant\n": text for cue, text in REPLIES.items()}
    with forerun.load(make_scripted(tmp_path_factory.mktemp("json"), script, CHATML)) as engine:
        yield engine


@pytest.mark.parametrize(
    ("schema", "good", "bad", "cause"),
    [
        (UNIQUE, "A", "B", "non-unique"),
        (HAS_DIGIT, "C", "D", "match"),
        (POINTER, "E", "D", "json-pointer"),
    ],
)
def test_a_reply_that_does_not_fit_is_an_error(engine, caplog, schema, good, bad, cause):
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert engine.generate(good, **wanted).content == REPLIES[good]
    with pytest.raises(forerun.ForerunError, match=f"does not fit: .*{cause}"):
        engine.generate(bad, **wanted)
    assert engine.generate(bad, max_tokens=2, **wanted).finish_reason == "length"
    assert not caplog.text


def test_checking_reads_no_file_that_a_schema_links_to(tmp_path):
    (path := tmp_path / "any.json").write_text("{}")
    assert "only to its own parts" in trial.misfit({"$ref": path.as_uri()}, "1", lambda: None)


def test_other_replies_go_on_while_one_is_checked(engine, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def misfit(schema, text, check_cancelled):
        began.set()
        return None if may_end.wait(10) else "the other reply had to wait"

    monkeypatch.setattr(trial, "misfit", misfit)
    with ThreadPoolExecutor() as pool:
        checked = pool.submit(engine.generate, "A", response_format=HELD)
        assert began.wait(10)
        assert engine.generate("C").text == REPLIES["C"]
        may_end.set()
        assert checked.result().text == REPLIES["A"]


def test_only_a_few_replies_are_checked_at_once(engine, monkeypatch):
    running, counts = [], []

    def child(*_):
        running.append(1)
        counts.append(len(running))
        time.sleep(0.1)
        running.pop()
        return ""

    engine.generate("A", response_format=HELD, max_tokens=1)  # so that the schema has had its trial
    monkeypatch.setattr(trial, "_run_child", child)
    replies = [reply.text for _, reply in engine.generate_many(["A"] * 12, response_format=HELD)]
    assert replies == [REPLIES["A"]] * 12 and 1 < max(counts) <= trial.MAX_CHILDREN


def test_a_check_ends_when_its_caller_leaves(engine, monkeypatch):
    began, ended = threading.Event(), threading.Event()

    def misfit(schema, text, check_cancelled):
        began.set()
        try:
            for _ in range(1000):
                check_cancelled()
                time.sleep(0.01)
        finally:
            ended.set()

    monkeypatch.setattr(trial, "misfit", misfit)
    chunks = engine.stream("A", response_format=HELD)
    next(chunks)
    assert began.wait(10)
    chunks.close()
    assert ended.wait(5)


@pytest.mark.timeout(30)
def test_a_check_that_cannot_run_leaves_no_caller_waiting(engine, monkeypatch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        with pytest.raises(forerun.ForerunError, match="non-unique"):
            engine.generate("B", response_format=HELD)
    monkeypatch.setattr(trial, "misfit", lambda *_: 1 / 0)
    with pytest.raises(forerun.ForerunError, match="could not be checked: ZeroDivision"):
        engine.generate("A", response_format=HELD)
