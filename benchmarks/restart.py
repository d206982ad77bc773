"""What prompts on disk save after a restart, and what keeping them costs.

    python -m benchmarks.restart --model MODEL --tokens 6000

The system prompt is the start of the language reference that comes with Python, and the questions
are model-written. Each question is put to a new process, and then to an engine that has the system
prompt in memory. Emptying the operating system's file cache needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from types import SimpleNamespace
from typing import Any

from forerun.api import Engine
from forerun.checkpoint import store
from forerun.engine.vault import VARIABLE, find_vault
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings

QUESTIONS = (
    "Explain what an augmented assignment does, and how it differs from a plain one.",
    "When should I use assert, and when should I raise an exception myself?",
    "How does Python look up an attribute of an instance? Go through the steps.",
    "Write a short class with a descriptor, and say why it works.",
    "What are coroutines for? Give an example that a beginner could follow.",
    "Describe three mistakes that people make with unpacking, and how to avoid them.",
    "Which of these rules would surprise someone who comes from Java, and why?",
)
MANY_PAGES = 10_000
CHILD = """
import json, sys, time, forerun
model, dtype, prompt, options = json.load(sys.stdin)
with forerun.load(model, dtype=dtype) as engine:
    loaded = time.time()
    reply = engine.generate(prompt, **options)
    ended = time.time()
times = {"loaded": loaded, "request_s": ended - loaded, "closing_s": time.time() - ended}
print(json.dumps(times | vars(reply.stats) | {"token_ids": reply.token_ids}))
"""


def in_new_process(*arguments: object) -> Any:
    start, command = time.time(), [sys.executable, "-c", CHILD]
    output = subprocess.check_output(command, input=json.dumps(arguments), text=True)
    run = SimpleNamespace(**json.loads(output))
    run.from_start_s = run.loaded - start + run.first_token_s
    return run


def uncache(paths: Iterable[str]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def speed(runs: Iterable[Any]) -> float:
    tokens, seconds = zip(*((r.completion_tokens - 1, r.decode_s) for r in runs), strict=True)
    return sum(tokens) / sum(seconds)


def report(name: str, cold: Any, runs: list[Any]) -> None:
    first, whole = (median(getattr(r, k) for r in runs) for k in ("first_token_s", "from_start_s"))
    print(
        f"{name}: first token in {first:.2f} s, {cold.first_token_s / first:.1f} times sooner; "
        f"from the process's start {whole:.2f} s, {cold.from_start_s / whole:.1f} times sooner",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=6000, help="in the system prompt")
    args = parser.parse_args()
    options: Any = {"max_tokens": 128, "temperature": 0}
    settings = Settings(model=args.model, dtype=args.dtype, share_replies=False)

    # Beside the usual cache, since the folder for temporary files may be in memory.
    (home := store.home() or Path.cwd()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as folder:
        os.environ |= {store.VARIABLE: folder, VARIABLE: "off"}
        runtime = load_runtime(settings)  # which also packs the weights
        del os.environ[VARIABLE]
        vault, engine = find_vault(), Engine(runtime)
        assert vault
        text = " ".join(" ".join(topics.values()).split())[: args.tokens * 8]
        ids = runtime.tokenize(text[: args.tokens * 5], Options(raw=True))[: args.tokens]
        options["system"] = runtime.codec.tokenizer.decode(ids)

        def restarted(question: str) -> Any:
            return in_new_process(args.model, args.dtype, question, options)

        cold = restarted(QUESTIONS[0])
        print(
            f"cold: {cold.prompt_tokens} tokens, first token in {cold.first_token_s:.1f} s, from "
            f"the process's start {cold.from_start_s:.1f} s. Writing "
            f"{sum(file.size for file in vault.files()) / 1e6:.0f} MB then took "
            f"{cold.closing_s:.2f} s, {cold.closing_s / cold.request_s:.1%} of the request"
        )
        start = time.time()
        same = [engine.generate(QUESTIONS[0], **options).token_ids == cold.token_ids]
        print(f"that request took {cold.request_s / (time.time() - start):.3f} of one without disk")
        same.append(restarted(QUESTIONS[0]).token_ids == cold.token_ids)
        from_disk, from_memory = [], []
        for number, question in enumerate(QUESTIONS[1:]):
            if number % 2:
                uncache(file.path for file in vault.files())
            from_disk.append(restarted(question))
            from_memory.append((reply := engine.generate(question, **options)).stats)
            same.append(reply.token_ids == from_disk[-1].token_ids)
        engine.close()
        report("from disk", cold, from_disk[::2])
        report("with the pages out of the file cache", cold, from_disk[1::2])
        print(
            f"from memory: first token in {median(r.first_token_s for r in from_memory):.2f} s. "
            f"Decoding from disk is {speed(from_disk) / speed(from_memory):.3f} times as fast as "
            f"that, {speed(from_memory):.1f} tokens/s. Same text: {sum(same)} of {len(same)}"
        )

        options["max_tokens"] = 1
        others = [vault.folder / f"{os.urandom(16).hex()}.page" for _ in range(MANY_PAGES)]
        few, many = [], []
        for _ in range(3):
            few.append(restarted(QUESTIONS[0]).from_start_s)
            for path in others:
                path.touch()
            many.append(restarted(QUESTIONS[0]).from_start_s)
            for path in others:
                path.unlink()
        print(
            f"a repeat, from the process's start: {median(few):.2f} s, and with {MANY_PAGES} more "
            f"files {median(many):.2f} s"
        )


if __name__ == "__main__":
    main()
