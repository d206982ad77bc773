import json
import shutil
import subprocess

import pytest

import forerun
from forerun.batch.answers import claim
from tests.batch.files import RECORDS, results, save
from tests.cli.terminal import COMMAND, call, refusal, spawn
from tests.server.harness import wait_until
from tests.tiny import make_checkpoint, write_json


def test_each_record_gets_its_reply_or_its_error_in_order(
    capsys, tmp_path, tiny_target, flags, out
):
    bad = [{"id": "\ud83d\u2028", "prompt": "x" * 600}, {"question": "?"}]
    save(tmp_path / "in.jsonl", [*RECORDS[:2], *bad, *RECORDS[2:]])
    done = call(capsys, *flags, "--temperature", 0.8, "--seed", 1)
    assert (done.status, done.out) == (1, "")
    assert "1/8 records, about 0:00:" in done.err and "2 of 8 records failed" in done.err
    one, two, long, keyless, *rest = results(out)
    assert long["id"] == bad[0]["id"] and long["error"].startswith("line 3: The prompt has")
    assert keyless["id"] is None and "only ['question']" in keyless["error"]
    with forerun.load(tiny_target, draft="none", threads=1) as engine:
        for line, record in zip([one, two, *rest], RECORDS, strict=True):
            reply = engine.generate(record["prompt"], max_tokens=8, temperature=0.8, seed=1)
            assert (line["id"], line["text"]) == (record["id"], reply.text)


def test_a_run_that_ended_at_any_byte_resumes_to_the_same_file(capsys, flags, out):
    call(capsys, *flags)
    whole, expected = out.read_bytes(), results(out)
    second = whole.index(b"\n") + 1
    edited = b"\xef\xbb\xbf" + whole[: whole.index(b"\n", second)].replace(b"\n", b"\r\n\r\n")
    cuts = (whole[:end] for end in (3, second - 1, second, second + 20, second + 70, -1, None))
    for left in (*cuts, whole[:second] + bytes(50), edited):
        out.write_bytes(left)
        assert call(capsys, *flags, "--draft", "none").status == 0
        kept = out.read_bytes().replace(b"\r\n\r\n", b"\n").removeprefix(b"\xef\xbb\xbf")
        out.write_bytes(kept)
        assert results(out) == expected
        assert len(left) < second or kept.startswith(whole[:second])  # with the old timings


@pytest.mark.slow
def test_a_killed_run_loses_and_doubles_nothing(capsys, tmp_path, flags, out):
    save(tmp_path / "in.jsonl", [{"prompt": f"Say {n}"} for n in range(400)])
    slow = ["--draft", "py:tests.server.tuned:Slow", "--gamma", 1, "--max-tokens", 3]
    with subprocess.Popen([*COMMAND, *map(str, flags + slow)], stderr=subprocess.DEVNULL) as child:
        wait_until(lambda: out.exists() and b"\n" in out.read_bytes())
        child.kill()
    assert "resuming after" in call(capsys, *flags, "--max-tokens", 3).err
    assert [line["id"] for line in results(out)] == list(range(1, 401))


def test_another_runs_output_is_refused_and_left_as_it_is(
    capsys, tmp_path, tiny_target, tiny_draft, flags, out
):
    call(capsys, *flags)
    whole, source = out.read_bytes(), tmp_path / "in.jsonl"
    for other in ["--seed", 0], ["--model", tiny_draft], ["--dtype", "q8"], ["--raw"]:
        assert "another model, dtype" in refusal(call(capsys, *flags, *other))
    assert "other prompts" in refusal(call(capsys, *flags, "--template", "Say {prompt}"))
    save(source, [*RECORDS[:2], *RECORDS[3:]])
    assert "other prompts, from the record at line 3" in refusal(call(capsys, *flags))
    save(source, RECORDS[:2])
    assert "more records" in refusal(call(capsys, *flags))
    with claim(out):
        assert "Another batch" in refusal(call(capsys, *flags))
    assert out.read_bytes() == whole

    source.write_text(json.dumps(RECORDS[0]))  # its one line starts as a result's would
    assert "not the output of a batch" in refusal(call(capsys, *flags, "--out", source))
    assert json.loads(source.read_text()) == RECORDS[0]

    save(source, [*RECORDS, {"prompt": "One more"}])
    moved = shutil.copytree(tiny_target, tmp_path / "moved")
    assert call(capsys, *flags, "--model", moved).status == 0
    assert out.read_bytes().startswith(whole) and len(results(out)) == 7
    write_json(moved / "generation_config.json", {"do_sample": True})
    assert "another model" in refusal(call(capsys, *flags, "--model", moved))


def test_the_digests_that_users_have_stored_do_not_change(capsys, flags, out, request):
    model = request.config.rootpath / "tests/compatibility/0.1.0/target"
    call(capsys, *flags, "--model", model, "--stop", "x", "--logit-bias", "7=1", "--top-k", 0)
    assert results(out)[0]["run"] == "72c7330b2e87-ac8b1b269659"


def test_mistakes_are_refused_before_any_line(capsys, tmp_path, flags, out):
    assert "999" in refusal(call(capsys, *flags, "--logit-bias", "999=1"))
    assert "must be a file" in refusal(call(capsys, *flags, "--out", tmp_path))
    assert "Cannot write" in refusal(call(capsys, *flags, "--out", tmp_path / "no" / "out"))
    assert "Cannot read" in refusal(call(capsys, *flags, "--prompts", tmp_path / "missing"))
    assert not out.exists()
    assert "6 of 6 records failed" in refusal(call(capsys, *flags, "--context", 30))


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: {"name": "reply", "schema": s}])
def test_a_schema_shapes_every_reply(capsys, tmp_path, flags, out, wrap):
    model = make_checkpoint(tmp_path / "model", generation_config={"eos_token_id": 258})
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps(wrap({"enum": ["yes", "no"]})), encoding="utf-8-sig")
    more = ["--model", model, "--json-schema", schema]
    assert call(capsys, *flags, *more).status == 0
    assert {json.loads(line["content"]) for line in results(out)} <= {"yes", "no"}
    assert json.loads(call(capsys, "generate", "Hi", *more).out) in ("yes", "no")
    for text, cause in ("{", "not valid JSON"), ("[]", "no JSON Schema"):
        schema.write_text(text)
        assert cause in refusal(call(capsys, "generate", "Hi", *more))


@pytest.mark.slow
def test_a_terminal_shows_the_time_left(flags):
    child = spawn(*flags)
    child.expect(r"1/6.*about 0:00:\d\d left")
    child.expect_exact("6 of 6 answered")
