"""Time `forerun batch` against `generate_many`, and compare its memory at two sizes of file.

    python benchmarks/batch.py [--model MODEL] [--records 1000] [--turns 3]

Each is a whole process, so loading counts for both. They take turns at going first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

MAX_TOKENS = 4  # short replies, so that the work for each record shows
IN_PYTHON = f"""
import json, sys, forerun
with forerun.load(sys.argv[1], dtype="q8") as engine, open(sys.argv[2]) as file:
    prompts = (json.loads(line)["prompt"] for line in file)
    for _, reply in engine.generate_many(prompts, max_tokens={MAX_TOKENS}):
        assert reply.token_ids
"""


def run(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB on Linux."""
    start = perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"this failed: {child.args}")
    return perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=1000, help="memory also gets ten times this")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prompts, out = Path(folder, "prompts.jsonl"), Path(folder, "out.jsonl")

        def write(count: int) -> None:
            records = ({"prompt": f"Is {n} odd?"} for n in range(count))
            prompts.write_text("".join(json.dumps(record) + "\n" for record in records))

        def batch() -> tuple[float, float]:
            out.unlink(missing_ok=True)
            flags = "--model", args.model, "--dtype", "q8", "--max-tokens", MAX_TOKENS
            return run("-m", "forerun", "batch", "--prompts", prompts, "--out", out, *flags)

        def many() -> tuple[float, float]:
            return run("-c", IN_PYTHON, args.model, prompts)

        write(1)
        batch()  # packs the weights
        write(args.records)
        turns = [{f: f() for f in (batch, many)[:: (-1) ** turn]} for turn in range(args.turns)]
        ratios = sorted(turn[many][0] / turn[batch][0] for turn in turns)
        print("batch, as a share of generate_many's speed:", *(f"{r:.3f}" for r in ratios))
        peak = statistics.median(turn[batch][1] for turn in turns)
        print(f"peak at {args.records} records: {peak:.0f} MB", flush=True)
        write(10 * args.records)
        print(f"peak at {10 * args.records} records: {batch()[1]:.0f} MB")


if __name__ == "__main__":
    main()
