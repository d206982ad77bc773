"""The prompts in a file of records."""

import os
from dataclasses import dataclass
from io import StringIO
from typing import Any

from forerun.chat.messages import clean_messages
from forerun.errors import ForerunError, RequestError, check_unicode
from forerun.records.parsing import choose_parser
from forerun.records.record import Record
from forerun.textfile import read_text

DEFAULT_TASK = "prompts"

_PROMPT_KEYS = ("prompt", "messages", "turns")


@dataclass(frozen=True)
class TaskPrompt:
    task: str
    prompt: str | list[dict[str, Any]]  # text or chat messages


def read_prompts(path: str | os.PathLike[str]) -> list[TaskPrompt]:
    """All of them, or an error for the first record that has none."""
    lines, prompts = StringIO(read_text(path)).readlines(), []
    for record in choose_parser(lines, path)(lines):
        try:
            prompts.append(TaskPrompt(_task(record), prompt_of(record)))
        except RequestError as error:
            raise ForerunError(f"{path}, {record.place}: {error}") from error
    if not prompts:
        raise ForerunError(f"{path} holds no prompts. Write one a line, as text or JSON.")
    return prompts


def prompt_of(record: Record) -> str | list[dict[str, Any]]:
    if record.problem:
        raise RequestError(record.problem)
    keys = [key for key in _PROMPT_KEYS if key in record.fields]
    keys = keys or [key for key in _PROMPT_KEYS if record.key(key)]
    if not keys:
        raise RequestError(
            f'It has no "prompt", "messages" or "turns", only {list(record.fields)!r:.100}. '
            "Rename the key that holds the prompt."
        )
    # Exports of mixed records fill the unused keys with null.
    key = next((key for key in keys if record.get(key)), keys[0])
    prompt = record.get(key)
    if key == "turns" and isinstance(prompt, list) and prompt:
        prompt = prompt[0]  # later turns answer a reply that the file does not hold
    if key == "messages" or (key == "prompt" and isinstance(prompt, list)):
        return _question(clean_messages(prompt))
    if not isinstance(prompt, str) or not prompt.strip():
        raise RequestError(f'"{key}" is empty or not text. Give it a prompt, or remove it.')
    check_unicode(prompt, key)
    return prompt


def _task(record: Record) -> str:
    given = (record.get(key) for key in ("task", "category"))
    task = str(next((value for value in given if value is not None), "")).strip() or DEFAULT_TASK
    check_unicode(task, "task")
    return task


def _question(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Chat data sets end with the answer, which is what the model is about to write."""
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise RequestError("Every message is the assistant's. Add one from the user.")
    return messages
