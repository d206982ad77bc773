"""Passes, prompts and memory beside llama.cpp's, on random weights at the sizes of real models.

    python -m benchmarks.real_widths LLAMA_BENCH FOLDER [--models NAME ...]

The files are made in FOLDER if they are not there, and take 12 GB. The two engines take turns, each
in a process of its own, and every figure is the median of the turns.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import forerun
from forerun.backends.interface import Model, ModelInfo, chain
from forerun.backends.prefill import prefill, prefill_logits
from forerun.backends.select import load_model
from forerun.checkpoint.source import open_checkpoint
from forerun.settings import Settings

ROWS = (1, 2, 4, 8, 16)
PROMPT_TOKENS, PASSES, LONG_CONTEXT = 512, 12, 32_000


def random_tokens(model: Model, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(model.info.vocab_size, size=count).tolist()


def time_ours(path: Path, threads: int) -> dict[Any, float]:
    """Seconds for a prompt, and for a pass of each size with all its logits and its commit."""
    model = load_model(open_checkpoint(path), Settings(threads=threads), "auto")
    prefill(model, cache := model.new_cache(), random_tokens(model, 16, 0))
    seconds: dict[Any, list[float]] = {rows: [] for rows in ROWS}
    for round_ in range(PASSES):
        for rows in ROWS:
            segment = chain(cache, random_tokens(model, rows, 100 * round_ + rows), range(rows))
            start = perf_counter()
            model.forward([segment])
            cache.commit(range(-(-rows // 2)))
            seconds[rows].append(perf_counter() - start)
    prompt, start = random_tokens(model, PROMPT_TOKENS, 1), perf_counter()
    list(prefill_logits(model, model.new_cache(), prompt, first=PROMPT_TOKENS - 1))
    return {"prompt": perf_counter() - start} | {rows: median(s) for rows, s in seconds.items()}


def time_peer(bench: Path, path: Path, threads: int) -> dict[Any, float]:
    sizes = ["-p", PROMPT_TOKENS, "-n", 2 * PASSES, "-t", threads, "-r", 1, "-o", "json"]
    prompt, reply = json.loads(subprocess.check_output([bench, "-m", path, *map(str, sizes)]))
    return {"prompt": PROMPT_TOKENS / prompt["avg_ts"], 1: 1 / reply["avg_ts"]}


def peak_memory(path: Path, threads: int, tokens: int) -> tuple[ModelInfo, int]:
    """Of a whole engine, over a prompt and a reply with drafts."""
    with forerun.load(path, draft=["lookup", "recycle"], threads=threads) as engine:
        target = engine._runtime.target
        engine.generate(random_tokens(target, tokens - 32, 2), max_tokens=32)
    unit = 1 if sys.platform == "darwin" else 1024
    return target.info, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def cache_bytes(info: ModelInfo, tokens: int, states: int) -> int:
    extra = info.cache_bounds.extra_bytes(tokens, states) if info.cache_bounds else 0
    return tokens * info.cache_bytes_per_token + extra


def peer_cache_bytes(bench: Path, path: Path) -> float:
    """What llama.cpp says that it has set aside. It is stopped before it fills that."""
    command, sizes = [bench, "-m", path, "-v", "-n", "0", "-p", str(LONG_CONTEXT)], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as peer:
        for line in peer.stderr or ():
            sizes += re.findall(rb"(?:KV|RS) buffer size = *([\d.]+) MiB", line)
            if b"compute buffer size" in line:
                peer.kill()
    return sum(map(float, sizes)) * 2**20


def apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def make(name: str, path: Path) -> None:
    from benchmarks import random_models  # which would count in the memory of every process

    random_models.write(name, partial := path.with_suffix(".part"))
    partial.rename(path)


def report(path: Path, args: argparse.Namespace) -> None:
    turns = [
        (apart(time_ours, path, args.threads), time_peer(args.llama_bench, path, args.threads))
        for _ in range(args.turns)
    ]
    ours, peer = (
        {key: median(t[key] for t in side) for key in side[0]} for side in zip(*turns, strict=True)
    )
    print(f"{path.stem}, random weights, {path.stat().st_size / 1e9:.2f} GB")
    for key, label, tokens in ((1, "one row", 1), ("prompt", "prompt", PROMPT_TOKENS)):
        rates = f"{tokens / ours[key]:.1f} tokens/s against {tokens / peer[key]:.1f}"
        each = ", ".join(f"{theirs[key] / own[key]:.2f}" for own, theirs in turns)
        print(f"  {label}: {rates}, {peer[key] / ours[key]:.2f} times (turns: {each})")
    print("  cost by rows:", ", ".join(f"{rows}: {ours[rows] / ours[1]:.2f}" for rows in ROWS))
    info, peak = apart(peak_memory, path, args.threads, args.memory_tokens)
    caches = cache_bytes(info, args.memory_tokens, 2)  # the request saves one state
    held = f"{info.weight_bytes / 1e6:.0f} of weights and {caches / 1e6:.0f} of caches"
    print(f"  peak at {args.memory_tokens} tokens: {peak / 1e6:.0f} MB, with {held}")
    sizes = cache_bytes(info, LONG_CONTEXT, 1) / 1e6, peer_cache_bytes(args.llama_bench, path) / 1e6
    print(
        f"  cache for {LONG_CONTEXT} tokens: {sizes[0]:.0f} MB against {sizes[1]:.0f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--models", nargs="+", default=["Qwen3.5-4B", "Gemma-4-E2B", "Qwen3-30B-A3B"]
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--memory-tokens", type=int, default=2048)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.models:
        if not (path := args.folder / f"{name}.gguf").exists():
            apart(make, name, path)
        report(path, args)


if __name__ == "__main__":
    main()
