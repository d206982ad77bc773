import json

import pytest

from forerun.errors import ForerunError
from forerun.requests.prompt_file import TaskPrompt, read_prompts

QUESTION = {"role": "user", "content": "雨?"}
RECORDS = [
    {"question_id": 1, "category": "maths", "turns": ["1 + 1?", "And twice that?"]},
    {"task": "edit", "prompt": "  one\ntwo\u2028three", "messages": None},
    {"messages": [QUESTION, {"role": "assistant", "content": "はい"}]},
    {"prompt": [QUESTION]},
]
EXPECTED = [
    TaskPrompt("maths", "1 + 1?"),
    TaskPrompt("edit", "  one\ntwo\u2028three"),
    TaskPrompt("prompts", [QUESTION]),
    TaskPrompt("prompts", [QUESTION]),
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.jsonl.txt"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join(LINES), "utf-8"),
        ("\r\n\r\n".join(["", *LINES, ""]), "utf-16"),
        ("\n\ufeff".join(LINES), "utf-8-sig"),
        (json.dumps(RECORDS, indent=2), "utf-8"),
        ("\n".join(json.dumps(record, indent=2) for record in RECORDS), "utf-8"),
    ],
    ids=["lines", "windows", "joined", "array", "indented"],
)
def test_json(tmp_path, name, text, encoding):
    assert read(tmp_path, name, text, encoding) == EXPECTED


def test_plain_text_has_one_prompt_a_line(tmp_path):
    prompts = read(tmp_path, "p.txt", "[INST] one \r\n\r\n{two}\u2028too\r\n42", "utf-8-sig")
    assert [item.prompt for item in prompts] == ["[INST] one", "{two}\u2028too", "42"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ("{'prompt': 'quotes'}", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"question": "x"}', r"only \['question'\]"),
        ('{"prompt": " "}', "empty"),
        ('{"turns": []}', "empty"),
        ('{"prompt": null}', "empty"),
        ("5", "not text"),
        ('{"prompt": "\\ud83d"}', "lone surrogate"),
        ('{"messages": [{"role": "usr", "content": "x"}]}', "role 'usr'"),
        ('{"messages": [{"role": "assistant", "content": "x"}]}', "from the user"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, line, cause):
    with pytest.raises(ForerunError, match=f"p.jsonl, line 3.*{cause}"):
        read(tmp_path, "p.jsonl", f"{LINES[0]}\n\n{line}\n")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.txt", "\ufeff \n", "no prompts"),
        ("p.json", "[]", "no prompts"),
        ("p.txt", "\n".join(["```json", *LINES, "```"]), "line 1: This is not valid JSON"),
        ("p.csv", "a,b", "table"),
        ("p.XLSX", "PK\0", "Export that table as CSV"),
    ],
)
def test_a_file_without_prompts_is_refused(tmp_path, name, text, cause):
    with pytest.raises(ForerunError, match=cause):
        read(tmp_path, name, text)


def test_a_table_gives_its_prompt_and_task_columns(tmp_path):
    prompts = read(tmp_path, "p.csv", "Task;Prompt\r\nmaths;1,5 + 1?\r\n", "utf-8-sig")
    assert prompts == [TaskPrompt("maths", "1,5 + 1?")]


def test_an_exact_key_goes_before_one_in_another_case(tmp_path):
    text = json.dumps({"Prompt": "v2", "messages": [QUESTION]})
    assert read(tmp_path, "p.jsonl", text) == [TaskPrompt("prompts", [QUESTION])]
