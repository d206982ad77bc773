"""Files of prompts: JSON Lines, a JSON array, or plain text with one prompt a line."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError, RequestError
from forerun.text.files import read_text
from forerun.text.messages import check_unicode, clean_messages

DEFAULT_TASK = "prompts"

_PROMPT_KEYS = ("prompt", "messages", "turns")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# Files joined with `cat` carry a byte-order mark at each seam.
_GAP = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class TaskPrompt:
    task: str
    prompt: str | list[dict[str, Any]]  # text or chat messages


def read_prompts(path: str | os.PathLike[str]) -> list[TaskPrompt]:
    suffix = Path(path).suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise ForerunError(
            f'{path} is a table. Export it as JSON Lines with a "prompt" key, or as plain text '
            "with one prompt a line."
        )
    text = read_text(path)
    if suffix in (".jsonl", ".ndjson", ".json") or _looks_like_json(text):
        prompts = [_from_record(record, where) for where, record in _records(text, path)]
    else:
        # Not splitlines, which also breaks at form feeds and at U+2028 inside a prompt.
        lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
        prompts = [TaskPrompt(DEFAULT_TASK, line) for line in lines if line]
    if not prompts:
        raise ForerunError(f"{path} holds no prompts. Write one a line, as text or JSON.")
    return prompts


def _looks_like_json(text: str) -> bool:
    """Records under a title or in a Markdown fence count too, or they would pass for prompts."""
    lines = [line for line in text[:65_536].split("\n") if line.strip()]
    records = sum(bool(_JSON_START.match(line)) and line.rstrip()[-1] == "}" for line in lines)
    return bool(_JSON_START.match(text)) or 2 * records > len(lines)


def _records(text: str, path: str | os.PathLike[str]) -> Iterator[tuple[str, object]]:
    """Each JSON value with its place. A value may span lines, and an array gives its items."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ForerunError(
                f"{path}, line {line} is not valid JSON ({error}). Write one object a line, such "
                'as {"prompt": "..."}, or plain text in a .txt file.'
            ) from error
        if isinstance(value, list):
            yield from ((f"{path}, line {line}, item {i}", v) for i, v in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _from_record(record: object, where: str) -> TaskPrompt:
    fields = record if isinstance(record, dict) else {"prompt": record}
    keys = [key for key in _PROMPT_KEYS if key in fields]
    if not keys:
        raise ForerunError(
            f'{where} has no "prompt", "messages" or "turns", only {list(fields)!r:.100}. '
            "Rename the key that holds the prompt."
        )
    # Exports of mixed records fill the unused keys with null.
    key = next((key for key in keys if fields[key]), keys[0])
    prompt = fields[key]
    if key == "turns" and isinstance(prompt, list) and prompt:
        prompt = prompt[0]  # later turns answer a reply that the file does not hold
    task = next((fields[k] for k in ("task", "category") if fields.get(k) is not None), "")
    task = str(task).strip() or DEFAULT_TASK
    try:
        check_unicode(task, "task")
        if key == "messages" or (key == "prompt" and isinstance(prompt, list)):
            return TaskPrompt(task, _question(clean_messages(prompt)))
        if not isinstance(prompt, str) or not prompt.strip():
            raise RequestError(f'"{key}" is empty or not text. Give it a prompt, or remove it.')
        check_unicode(prompt, key)
    except RequestError as error:
        raise ForerunError(f"{where}: {error}") from error
    return TaskPrompt(task, prompt)


def _question(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Chat data sets end with the answer, which is what the model is about to write."""
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise RequestError("Every message is the assistant's. Add one from the user.")
    return messages
