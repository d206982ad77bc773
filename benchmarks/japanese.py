"""The speed-up on Japanese, which the general draft was not trained on and spells in bytes.

Replies that fall into a loop are left out and counted, since `lookup` would flatter them. The
prompts are model-written.
"""

import argparse
from collections.abc import Sequence

from forerun.analysis.bench.figures import compare
from forerun.analysis.bench.race import prepare_cases, race
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt
from forerun.settings import Settings

PROMPTS = {
    "travel": "秋に金沢へ二泊三日で行きます。おすすめの過ごし方を教えてください。",
    "science": "空が青く見えるのはなぜですか。中学生にも分かるように説明してください。",
    "letter": "納品が三日遅れることを取引先に伝える、丁寧なメールを書いてください。",
    "cooking": "肉じゃがの作り方を、初めて料理をする人に向けて教えてください。",
    "history": "江戸時代の参勤交代は、地方の経済にどのような影響を与えましたか。",
    "story": "海辺の町の古い灯台を舞台にした、短い物語を書いてください。",
    "advice": "在宅勤務で集中力が続きません。どうすればよいでしょうか。",
    "computing": "データベースの索引とは何ですか。利点と欠点も述べてください。",
}
RUN_TOKENS = 8
LOOP_SHARE = 0.2  # of a reply's runs of that length are repeats


def loops(tokens: Sequence[int]) -> bool:
    runs = [tuple(tokens[i : i + RUN_TOKENS]) for i in range(len(tokens) - RUN_TOKENS + 1)]
    return len(runs) - len(set(runs)) > LOOP_SHARE * len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--dtype", default="q8")
    parser.add_argument("--draft", action="append", help="as for forerun bench")
    args = parser.parse_args()
    settings = Settings(model=args.model, dtype=args.dtype, draft=tuple(args.draft or ["auto"]))
    options = Options(max_tokens=128, temperature=0, template_args={"enable_thinking": False})
    with load_runtime(settings) as runtime:
        cases = prepare_cases(runtime, [TaskPrompt(*pair) for pair in PROMPTS.items()], options)
        runs = race(runtime, cases, [0, None])

    kept = [i for i, run in enumerate(runs[0]) if not loops(run.reply.token_ids)]
    print(f"{len(cases) - len(kept)} of {len(cases)} replies loop, and are left out")
    if kept:
        result = compare([runs[0][i] for i in kept], [runs[None][i] for i in kept])
        for task, figures in {**result.tasks, "all": result.overall}.items():
            print(
                f"{task}: {figures.speedup:.2f} times plain, {figures.tokens_per_pass:.2f} tokens "
                f"a pass, same text: {figures.same_text} of {figures.prompts}"
            )


if __name__ == "__main__":
    main()
