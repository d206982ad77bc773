"""What distillation gains: drafts against the one that they were made from, task by task.

    python -m benchmarks.distilled --model MODEL --prompts PROMPTS FOLDER [FOLDER ...]

A model that can think is raced both ways.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from forerun.analysis.bench.figures import compare
from forerun.analysis.bench.race import Case, Run, prepare_cases, turns
from forerun.loading.drafters import GENERAL_DRAFT
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import read_prompts
from forerun.runtime import Runtime
from forerun.settings import Settings


def race(runtimes: list[Runtime], cases: list[Case]) -> list[list[Run]]:
    runs: dict[Runtime, list[Run]] = {runtime: [] for runtime in runtimes}
    for case, runtime in turns(cases, runtimes):
        ending = runtime.finish(case.request)
        runs[runtime].append(Run(case, ending.reply, ending.tally))
    return list(runs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", required=True, type=Path)
    parser.add_argument("--start", default=GENERAL_DRAFT)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    settings = Settings(model=args.model, dtype=args.dtype, threads=2, share_replies=False)
    rivals = [  # on disk, one would find what another has left there
        load_runtime(replace(settings, draft=(draft, "lookup")), use_disk=False)
        for draft in (args.start, *args.folders)
    ]
    prompts, usual = read_prompts(args.prompts), Options(max_tokens=args.max_tokens, temperature=0)
    ways = {"as served": usual, "thinking off": replace(usual, reasoning_effort="none")}
    if len({tuple(rivals[0].tokenize("Hello", options)) for options in ways.values()}) == 1:
        del ways["thinking off"]

    for way, options in ways.items():
        cases = prepare_cases(rivals[0], prompts, options)
        untrained, *others = race(rivals, cases)
        before = compare(untrained, untrained).overall
        print(f"{way}: {before.tokens_per_s:.1f} tokens/s, {before.tokens_per_pass:.2f} a pass")
        for folder, runs in zip(args.folders, others, strict=True):
            result = compare(untrained, runs)
            whole, tasks = result.overall, result.tasks.items()
            print(
                f"  {folder}: {whole.speedup:.3f} times that, {whole.tokens_per_pass:.2f} a pass, "
                f"same text: {whole.same_text} of {whole.prompts}\n    "
                + ", ".join(f"{task} {figures.speedup:.2f}" for task, figures in tasks),
                flush=True,
            )
    for rival in rivals:
        rival.close()


if __name__ == "__main__":
    main()
