"""A batch that the release 4f06f07 wrote resumes, and keeps its answers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STORED = Path(__file__).parent
FLAGS = "--template Count-{animal} --temperature 0.7 --seed 1 --stop never --system Hi"


@pytest.mark.parametrize(
    ("name", "flags", "edit", "ids"),
    [
        ("prompts.txt", "", ("dog.\n", "dog.\nName a fox.\n"), [1, 2, 3]),
        ("records.csv", FLAGS, ("owls,too many", "owls"), ["r1", "r2", "r3", "r4"]),  # it failed
    ],
)
def test_only_the_record_without_an_answer_is_run(tmp_path, name, flags, edit, ids):
    prompts = shutil.copytree(STORED / "batch", tmp_path / "batch") / name
    prompts.write_text(prompts.read_text("utf-8").replace(*edit), "utf-8")
    out = prompts.with_suffix(".jsonl")
    answered = [line for line in out.read_bytes().splitlines() if "text" in json.loads(line)]

    command = [sys.executable, "-m", "forerun", "batch", "--max-tokens", "8", *flags.split()]
    files = ["--model", STORED / "0.1.0/target", "--prompts", prompts, "--out", out]
    subprocess.run([*command, *files], check=True)

    lines = out.read_bytes().splitlines()
    assert [json.loads(line)["id"] for line in lines] == ids
    assert json.loads(lines.pop(2))["text"]
    assert lines == answered  # with their timings, which a new answer would not repeat
