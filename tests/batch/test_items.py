import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.batch.items import Items, Template
from forerun.errors import ForerunError

ROWS = [["a1", "Rain, or; not", "雨"], ["a2", ' Say "hi"\nagain', ""], ["a3", "{x}\tand|", "5"]]
PROMPTS = [(name, f"{text} [{note}]") for name, text, note in ROWS]
TEMPLATE = "{text} [{side note}]"


def table(rows=ROWS, header=("id", "text", "side note"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue()


def read(tmp_path, name, text, template=TEMPLATE, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    items = Items(tmp_path / name, template and Template(template))
    assert items.total == len(list(items))
    return [(item.id, str(item.prompt)) for item in items]


def lines(rows=ROWS):
    records = (
        {"id": a, "text": b, "side note": int(c) if c == "5" else c or None} for a, b, c in rows
    )
    return [json.dumps(record, ensure_ascii=False) for record in records]


SAVED = {
    "commas": ("a.csv", table(), "utf-8"),
    "excel": ("a.CSV", table(delimiter=";"), "utf-8-sig"),
    "unicode text": ("a.txt", table(delimiter="\t"), "utf-16"),
    "old mac": ("a.csv", table(delimiter="|", lineterminator="\r", quoting=csv.QUOTE_ALL), "utf-8"),
    "hint": ("a.csv", "sep=;\n" + table(delimiter=";"), "utf-8"),
    "blank rows": ("a.csv", "\n,,\n" + table([[], ROWS[0], ["", " ", ""], *ROWS[1:], []]), "utf-8"),
    "typed header": ("a.csv", table(header=["ID", "Ｔext ", " Side Note"]), "utf-8"),
    "empty columns": (
        "a.csv",
        table([["", *r, ""] for r in ROWS], ["", "id", "text", "side note", ""]),
        "utf-8",
    ),
    "joined": (
        "a.csv",
        table(ROWS[:1]) + "\ufeff" + table(ROWS[1:], quoting=csv.QUOTE_ALL),
        "utf-8-sig",
    ),
    "json lines": ("a.jsonl", "\r\n\r\n".join(lines()), "utf-8-sig"),
    "json array": ("a.json", "[\n" + ",\n\n".join(lines()) + "\n]", "utf-16"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, caplog, saved):
    name, text, encoding = SAVED[saved]
    assert read(tmp_path, name, text, encoding=encoding) == PROMPTS
    assert not caplog.text


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.text('ab,;\t|"\n 雨\u2028').filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_any_cell_survives(tmp_path_factory, prompts, separator, alone):
    rows = [[prompt] if alone else [prompt, "x"] for prompt in prompts]
    text = table(rows, ["prompt", "other"][: len(rows[0])], delimiter=separator)
    assert read(tmp_path_factory.mktemp("t"), "a.csv", text, None) == list(enumerate(prompts, 1))


def test_a_title_above_the_header_is_left_out_aloud(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "Survey, 2026,,\n\n" + table()) == PROMPTS
    assert caplog.text.count("on line 3") == 1


def test_a_file_that_is_saved_anew_is_not_read_by_its_old_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,prompt\n7,Hi\n")
    items = Items(path, None)
    (tmp_path / "new").write_text("prompt,id\nHi,7\n")
    (tmp_path / "new").replace(path)
    with pytest.raises(ForerunError, match="changed while"):
        next(iter(items))


def test_a_shared_id_passes_only_as_often_as_it_is_answered(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,prompt\n7,a\n7,b\n7,c\n")
    assert Items(path, None, answered_ids=["7", "7", 7]).total == 3
    with pytest.raises(ForerunError, match="'7' at line 2 and at line 4"):
        Items(path, None, answered_ids=["7", "7"])


def test_a_record_is_never_given_anothers_id(tmp_path):
    text = '{"id": 0, "prompt": "a"}\n{"id": 1, "prompt": "b\n{"id": 2, "prompt": "c"}\n"d"'
    assert [name for name, _ in read(tmp_path, "a.jsonl", text, None)] == [0, None, 2, None]


def test_a_word_that_is_also_the_header_is_a_record(tmp_path):
    assert read(tmp_path, "a.csv", "word\nWord\npear", "{word}") == [(1, "Word"), (2, "pear")]


def test_a_stray_quote_among_tabs_is_refused(tmp_path):
    assert read(tmp_path, "a.tsv", 'id\tprompt\n1\t"if a:\n\tb()"\n', None) == [
        ("1", "if a:\n\tb()")
    ]
    with pytest.raises(ForerunError, match="line 2 has a cell in quotes"):
        read(tmp_path, "a.tsv", 'id\tprompt\n1\t"Open\n2\tIt is 5"\n', None)


@pytest.mark.parametrize("text", ["id, prompt\n7, Hi", "sep=;\nid;prompt;my note\n7;Hi;x"])
def test_a_table_needs_no_suffix(tmp_path, text):
    assert read(tmp_path, "a.txt", text, None) == [("7", "Hi")]


def test_prose_that_has_the_word_prompt_is_no_header(tmp_path):
    text = "Define: late, prompt, early"
    assert read(tmp_path, "a.txt", f"{text}\n\nTwo\n", None) == [(1, text), (2, "Two")]
    assert read(tmp_path, "a.txt", "Hi", "{{{prompt}}}") == [(1, "{Hi}")]


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("a.csv", "b,one, two,three", "more cells than the header's 3"),
        ("a.csv", "b,short", "no 'side note'"),
        ("a.csv", 'b,"Hi" she said,x', "quotes do not pair up"),
        ("a.csv", "b,,", "is empty"),
        ("a.jsonl", '{"text": "cut', "not valid JSON"),
        ("a.jsonl", '{"text": "x", "side note": "y"', "not valid JSON"),
        ("a.csv", "b,one, two,", "more cells"),
        ("a.jsonl", '{"id": "b",', "not valid JSON"),
        ("a.jsonl", '{"text": NaN, "side note": null}', "is empty"),
        ("a.jsonl", "7", "no 'text'"),
    ],
)
def test_a_bad_record_spoils_no_other(tmp_path, name, line, cause):
    good = table([ROWS[0], ROWS[2]]).splitlines() if name == "a.csv" else lines()[::2]
    first, (_, problem), last = read(tmp_path, name, "\n".join([*good[:-1], line, good[-1]]))
    assert [first, last] == PROMPTS[::2] and cause in problem


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "a.csv",
            "id,words\n1,x",
            "no header that names 'text', 'side note'. It starts 'id,words'",
        ),
        ("a.csv", "text,Text,side note\n", "several columns named 'text'"),
        ("a.csv", 'text,side note\na,b\n"open,x\nc,d\n', "line 3: Its quotes do not pair up"),
        ("a.csv", "text,side note\n\n", "holds no records"),
        ("a.csv", "text,side note\n" + "a,b\n" * 5000 + "雨,c", "line 5002.*Shift_JIS"),
        ("a.json", '[\n{"text": "a"},\n\n{"text" "b"}\n]', "not valid JSON.*line 4, column 9"),
        ("a.jsonl", '{"txt": "a"}', r"At line 1: It has no 'text', only \['txt'\]"),
        ("a.xlsx", "PK\0", "Export that table as CSV"),
    ],
    ids=lambda value: value[:24],
)
def test_a_file_that_cannot_be_read_is_refused_whole(tmp_path, name, text, cause):
    with pytest.raises(ForerunError, match=cause):
        read(tmp_path, name, text, encoding="shift_jis")


@pytest.mark.parametrize("text", ["prompt.txt", "{{ text }}", '{text} as {"a": 1}', "{}", "{text"])
def test_a_template_that_would_mislead_is_refused(text):
    with pytest.raises(ForerunError, match="--template"):
        Template(text)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_file_is_never_held_whole(tmp_path, name):
    line = "x" * 1000 if name == "a.csv" else json.dumps({"prompt": "x" * 1000})
    (tmp_path / name).write_text("prompt\n" + f"{line}\n" * 5000)
    tracemalloc.start()
    count = Items(tmp_path / name, None).total
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count >= 5000 and peak < 1_000_000
