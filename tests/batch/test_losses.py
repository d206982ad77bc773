"""A batch gives every record its line, or says that it has not."""

import json
import os
import subprocess

import pytest

import forerun
from forerun.batch.answers import Results
from forerun.runtime import Runtime
from tests.batch.files import RECORDS, results, save
from tests.cli.terminal import COMMAND, call, refusal
from tests.tiny import make_checkpoint


@pytest.fixture
def source(tmp_path, flags):
    return tmp_path / "in.jsonl"


@pytest.fixture
def asked(monkeypatch):
    """The requests that reach the model."""
    requests, submit = [], Runtime.submit

    def noting(self, request, *args, **kwargs):
        requests.append(request)
        return submit(self, request, *args, **kwargs)

    monkeypatch.setattr(Runtime, "submit", noting)
    return requests


def after_writing(monkeypatch, count, action):
    write, calls = Results.write, []

    def wrapped(*args):
        write(*args)
        calls.append(None)
        if len(calls) == count:
            action()

    monkeypatch.setattr(Results, "write", wrapped)


@pytest.mark.parametrize("size", [0, 20_000, 20_017])
def test_an_input_that_is_cut_meanwhile_fails(capsys, monkeypatch, source, flags, size):
    save(source, [{"prompt": f"{n:0100}"} for n in range(400)])
    after_writing(monkeypatch, 1, lambda: os.truncate(source, size))
    assert "in.jsonl changed" in refusal(call(capsys, *flags, "--max-tokens", 1))


@pytest.mark.parametrize("count", [4, len(RECORDS)])
@pytest.mark.parametrize("how", ["deleted", "replaced", "emptied"])
def test_an_output_that_is_taken_away_fails(capsys, monkeypatch, source, flags, out, how, count):
    def spoil():
        assert out.stat().st_size
        if how != "emptied":
            out.unlink()
        if how != "deleted":
            out.write_text("")

    save(source, records := [RECORDS[0] | {"prompt": "a", "max_tokens": 1}, *RECORDS[1:]])
    after_writing(monkeypatch, count, spoil)
    assert "out.jsonl was moved, replaced or changed" in refusal(call(capsys, *flags))
    assert call(capsys, *flags).status == 0
    assert [line["id"] for line in results(out)] == [record["id"] for record in records]


def test_json_that_the_limit_cuts_has_failed(capsys, tmp_path, source, flags, out):
    model = make_checkpoint(tmp_path / "model", generation_config={"eos_token_id": 258})
    (schema := tmp_path / "schema.json").write_text('{"const": "a long answer"}')
    more = ["--model", model, "--json-schema", schema]
    save(source, [RECORDS[0], RECORDS[1] | {"max_tokens": 30}])
    assert "1 of 2 records failed" in refusal(call(capsys, *flags, *more))
    cut, whole = results(out)
    assert "cut after 8 tokens" in cut["error"] and whole["content"].strip() == '"a long answer"'
    del cut["error"]  # as earlier releases wrote such a line
    save(out, [cut | {"text": '"a long ', "finish_reason": "length"}, whole])
    assert "1 of 2 records failed" in refusal(call(capsys, *flags, *more))
    done = call(capsys, "generate", "Hi", *more, "--max-tokens", 3)
    assert done.status == 1 and "cut after 3 tokens" in done.err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "in.jsonl",
            '{"prompt": "a", "max_tokens": 3.0, "system": "12", "seed": null}\n'
            '{"prompt": "b", "temperature": 1.5, "seed": 4}\n',
        ),
        ("in.csv", "prompt;Max Tokens;system;temperature;seed\na;3;12;;\nb;;;1,5;4\n"),
    ],
)
def test_a_records_own_options_are_used(capsys, tmp_path, tiny_target, flags, out, name, text):
    (tmp_path / name).write_text(text)
    done = call(capsys, *flags, "--prompts", tmp_path / name, "--system", "Flag")
    assert done.status == 0 and done.err.count("sets its own max_tokens, system") == 1
    with forerun.load(tiny_target, draft="none") as engine:
        expected = [
            engine.generate("a", max_tokens=3, system="12"),
            engine.generate("b", max_tokens=8, system="Flag", temperature=1.5, seed=4),
        ]
    assert [line["text"] for line in results(out)] == [reply.text for reply in expected]


def test_a_field_of_the_template_is_no_option(capsys, source, flags, out):
    save(source, [{"temperature": -3}, {"temperature": 4, "max_tokens": "many"}])
    assert call(capsys, *flags, "--template", "{temperature} degrees").status == 1
    cold, wrong = results(out)
    assert "text" in cold and wrong["error"].startswith("line 2: max_tokens must be")


def test_a_line_that_lacked_its_records_options_is_kept_until_it_is_deleted(
    capsys, source, flags, out
):
    call(capsys, *flags)
    before = out.read_text().splitlines(keepends=True)
    save(source, [RECORDS[0] | {"max_tokens": 2}, *RECORDS[1:]])
    assert "1 lines" in call(capsys, *flags).err and out.read_text() == "".join(before)
    out.write_text("".join(before[1:]))
    assert call(capsys, *flags).status == 0
    first, *rest = out.read_text().splitlines(keepends=True)
    assert len(json.loads(first)["text"]) == 2 and rest == before[1:]


def test_two_records_with_one_id_are_refused(capsys, source, flags, out):
    save(source, [{"id": 7, "prompt": "a"}, *RECORDS, {"id": "7", "prompt": "b"}])
    assert "'7' at line 1 and at line 8" in refusal(call(capsys, *flags))
    assert not out.exists()
    save(source, [RECORDS[0], {"prompt": ""}, RECORDS[1]])
    call(capsys, *flags)
    save(source, [RECORDS[0], RECORDS[0], RECORDS[1]])
    assert "'r0' at line 1 and at line 2" in refusal(call(capsys, *flags))


@pytest.mark.parametrize("mend", ["edited", "removed", "split in two"])
@pytest.mark.parametrize("place", [0, 2, 6])
@pytest.mark.slow
def test_a_mended_record_is_answered_and_the_rest_is_kept(
    capsys, tmp_path, source, flags, out, asked, place, mend
):
    save(source, [*RECORDS[:place], {"id": "bad", "prompt": ""}, *RECORDS[place:]])
    out.touch(0o600)
    for _ in range(2):
        assert call(capsys, *flags).status == 1
    good = [line for line in out.read_text().splitlines() if '"error"' not in line]
    new = [{"id": n, "prompt": "x"} for n in range({"edited": 1, "removed": 0}.get(mend, 2))]
    save(source, records := [*RECORDS[:place], *new, *RECORDS[place:]])
    assert call(capsys, *flags).status == 0
    assert [line["id"] for line in results(out)] == [record["id"] for record in records]
    assert set(good) <= set(out.read_text().splitlines()) and len(asked) == len(records)
    assert out.stat().st_mode & 0o777 == 0o600 and sorted(tmp_path.iterdir()) == [source, out]


@pytest.mark.parametrize("cut", ['{"messages": [', '{"prompt": "a", "tags": [1,', '{"prompt":'])
@pytest.mark.parametrize(("repeats", "after"), [(1, 1), (1, 100), (3, 2)])
def test_a_cut_line_is_one_bad_record(capsys, source, flags, out, cut, repeats, after):
    source.write_text(f"{cut}\n" * repeats + '{"prompt": "a"}\n' * after)
    assert call(capsys, *flags, "--max-tokens", 1).status == 1
    assert ["error" in line for line in results(out)] == [True] * repeats + [False] * after


def test_a_cut_list_among_records_is_one_bad_record(capsys, source, flags, out):
    source.write_text('{"prompt": "a"}\n[{"role": "user", "content":\n' + '{"prompt": "b"}\n' * 2)
    assert call(capsys, *flags).status == 1
    assert ["error" in line for line in results(out)] == [False, True, False, False]


def test_replies_that_waited_behind_a_long_one_are_not_made_again(
    capsys, monkeypatch, tmp_path, source, flags, out, asked
):
    def interrupt():
        raise KeyboardInterrupt

    save(source, records := [{"id": "long", "prompt": "a", "max_tokens": 400}, *RECORDS])
    after_writing(monkeypatch, len(RECORDS), interrupt)
    assert call(capsys, *flags, "--draft", "none").status == 130
    assert out.read_text() == ""
    with (tmp_path / ".out.jsonl.waiting").open("a") as spool:
        spool.write('1\t{"id": "lo')  # as a kill leaves it
    asked.clear()
    save(source, [*records[:-1], records[-1] | {"prompt": "edited"}])
    assert "resuming after 5 of 7" in call(capsys, *flags).err
    assert [request.max_tokens for request in asked] == [400, 8]
    assert [line["id"] for line in results(out)] == [record["id"] for record in records]
    assert sorted(tmp_path.iterdir()) == [source, out]


@pytest.mark.slow
def test_a_write_that_fails_names_its_file(capsys, source, flags, out):
    save(source, [{"prompt": "a", "max_tokens": 1}] * 20)
    limited = ["sh", "-c", 'ulimit -f 4 && exec "$@"', "sh", *COMMAND, *map(str, flags)]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert done.returncode == 1 and "File too large" in done.stderr and out.name in done.stderr
    assert call(capsys, *flags).status == 0 and len(results(out)) == 20


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Linux only")
def test_a_full_stdout_is_named():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"No space left on device: 'stdout'" in done.stderr
