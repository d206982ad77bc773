"""How long a short request takes beside a long prompt, and what that costs the long one."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import forerun

SHORT = "Name a fruit."


def seconds(engine: forerun.Engine, prompt: str | list[int], delay: float = 0) -> float:
    time.sleep(delay)
    start = time.perf_counter()
    engine.generate(prompt, max_tokens=4)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=7000, help="in the long prompt")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    def long_prompt() -> list[int]:  # a new one each time, so that no prefix is reused
        return random.choices(range(100, 10_000), k=args.tokens)

    losses = []
    with forerun.load(args.model) as engine, ThreadPoolExecutor(1) as pool:
        seconds(engine, "Warm up.")
        for run in range(args.runs):
            alone = seconds(engine, long_prompt())
            share = (run + 1) / (args.runs + 1)  # later chunks take longer
            short = pool.submit(seconds, engine, f"{run}. {SHORT}", share * alone)
            beside = seconds(engine, long_prompt())
            losses.append(beside / alone - 1)
            print(
                f"long alone {alone:.1f} s, beside the short one {beside:.1f} s; the short one, "
                f"sent after {share:.0%}, took {short.result():.2f} s, {short.result() / alone:.1%}"
            )
    print(f"the long prompt's median loss: {statistics.median(losses):.1%}")


if __name__ == "__main__":
    main()
