"""Race transformers' plain and assisted generation against Forerun with its target on torch.

All four share one loaded target and decode greedily. They take turns prompt by prompt, in rotating
order, so that a change in the machine's speed touches each alike.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import partial

import torch
import transformers

import forerun
from forerun.checkpoint.source import open_checkpoint
from forerun.requests.prompt_file import read_prompts

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
PLAIN, ASSISTED = "transformers plain", "transformers assisted"
OUR_PLAIN, OURS = "forerun plain", "forerun speculative"


@dataclass
class Run:
    token_ids: list[int]
    decoded: int  # tokens after those of the pass that read the prompt
    decode_s: float
    total_s: float


class Clock(transformers.generation.BaseStreamer):
    """`generate` puts the prompt, and then the tokens of each pass."""

    def __init__(self):
        self.puts = []

    def put(self, value):
        self.puts.append((time.perf_counter(), value.numel()))

    def end(self):
        pass


def run_transformers(model, assistant, prompt_ids, max_tokens):
    ids, clock, start = torch.tensor([prompt_ids]), Clock(), time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        assistant_model=assistant,
        do_sample=False,
        max_new_tokens=max_tokens,
        streamer=clock,
    )
    reply = output[0, len(prompt_ids) :].tolist()
    (first, num_first), (last, _) = clock.puts[1], clock.puts[-1]
    return Run(reply, max(0, len(reply) - num_first), last - first, last - start)


def run_forerun(engine, prompt_ids, max_tokens):
    engine._runtime.forget()  # transformers reuses no prefix either
    start = time.perf_counter()
    reply = engine.generate(prompt_ids, max_tokens=max_tokens, temperature=0)
    total_s = time.perf_counter() - start
    return Run(reply.token_ids, len(reply.token_ids) - 1, reply.stats.decode_s, total_s)


def encode(tokenizer, prompt):
    if isinstance(prompt, str) and not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def race(runners, prompts, max_tokens):
    names, runs = list(runners), {name: [] for name in runners}
    for index, prompt_ids in enumerate(prompts):
        turn = index % len(names)
        for name in names[turn:] + names[:turn]:
            runs[name].append(runners[name](prompt_ids, max_tokens))
        rates = ", ".join(f"{name} {decode_rate(runs[name][-1:]):.2f}" for name in names)
        print(f"prompt {index + 1} of {len(prompts)}: {rates}", file=sys.stderr)
    return runs


def decode_rate(runs):
    seconds = sum(run.decode_s for run in runs)
    return sum(run.decoded for run in runs) / seconds if seconds else float("nan")


def report(runs):
    print(f"{'':24}{'decode tokens/s':>16}{'with prompt':>13}  same text as {PLAIN}")
    for name, own in runs.items():
        whole = sum(len(run.token_ids) for run in own) / sum(run.total_s for run in own)
        same = sum(a.token_ids == b.token_ids for a, b in zip(own, runs[PLAIN], strict=True))
        print(f"{name:24}{decode_rate(own):16.2f}{whole:13.2f}  {same}/{len(own)}")
    rate = {name: decode_rate(own) for name, own in runs.items()}
    print(
        f"{OURS} / the faster of transformers: {rate[OURS] / max(rate[PLAIN], rate[ASSISTED]):.2f}"
    )
    print(f"{OURS} / {OUR_PLAIN}: {rate[OURS] / rate[OUR_PLAIN]:.2f}")


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="f32", choices=DTYPES)
    parser.add_argument("--prompts", required=True, help="a file in any form that bench reads")
    parser.add_argument("--max-tokens", default=128, type=count)
    parser.add_argument("--limit", type=count, help="use only the first prompts")
    args = parser.parse_args()

    prompts = read_prompts(args.prompts)[: args.limit]
    checkpoints = [open_checkpoint(name) for name in (args.model, args.draft)]
    for checkpoint in checkpoints:
        checkpoint.weights()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints[0].folder)
    model, assistant = (
        transformers.AutoModelForCausalLM.from_pretrained(each.folder, dtype=DTYPES[args.dtype])
        for each in checkpoints
    )
    threads = torch.get_num_threads()
    load = partial(forerun.load, model, tokenizer=tokenizer, threads=threads)
    with load(draft="none") as plain, load(draft=args.draft) as speculative:
        runners = {
            PLAIN: partial(run_transformers, model, None),
            ASSISTED: partial(run_transformers, model, assistant),
            OUR_PLAIN: partial(run_forerun, plain),
            OURS: partial(run_forerun, speculative),
        }
        for runner in runners.values():
            runner(encode(tokenizer, "Count to ten."), 8)  # warm up
        runs = race(runners, [encode(tokenizer, each.prompt) for each in prompts], args.max_tokens)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{args.model} in {args.dtype}, drafted by {args.draft}; {threads} threads, {versions}")
    report(runs)


if __name__ == "__main__":
    try:
        main()
    except forerun.ForerunError as error:
        sys.exit(str(error))
