"""The torch back end on a GPU, with random weights at the sizes of real models and no download.

    python benchmarks/gpu.py [--device cuda] [--dtype bfloat16] [--sizes 8B]

It checks that drafts leave the text as it is, and times a pass by rows, a draft step, and the work
that a round does outside the two models. It exits with 1 if the check fails.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from forerun.analysis.bench.passes import measure_passes
from forerun.backends.interface import Model
from forerun.backends.torch.device import find_device
from forerun.backends.torch.loading import wrap_model
from forerun.drafters.model import ModelDrafter
from forerun.drafters.recycle import RecycleDrafter
from forerun.engine.results import Reply
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.runtime import Runtime
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The vocabulary, and then those keys and the KV heads of a target and of its draft.
SIZES = {
    "8B": (128_256, (4096, 14336, 32, 32, 8), (2048, 8192, 16, 32, 8)),  # Llama 3.1 8B and 3.2 1B
    "1.7B": (49_152, (2048, 8192, 24, 32, 32), (576, 1536, 30, 9, 3)),  # SmolLM2, and its 135M
    "tiny": (1000, (128, 256, 2, 4, 2), (64, 128, 1, 2, 1)),  # only to try this script
}
GAMMA, PROMPT_TOKENS, REPLY_TOKENS = 4, 128, 64
MODES = {"greedy": {}, "sampled": {"temperature": 1}, "seeded": {"temperature": 1, "seed": 1}}
# How far a token may trail the best, as a share of the best's lead on the mean. Rounding decides
# near ties, while a token that the model did not choose trails by about 1.
ROUNDING = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}


def make_module(vocab_size: int, sizes: Sequence[int], args: argparse.Namespace) -> Any:
    config = LlamaConfig(
        **dict(zip([*KEYS, "num_key_value_heads"], sizes, strict=True)),
        vocab_size=vocab_size,
        initializer_range=1.3 / sizes[0] ** 0.5,  # so that the past matters at any width
        eos_token_id=None,
    )
    with find_device(args.device):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, args.dtype)).eval()


def adopt(module: Any) -> Model:
    model = wrap_model(module, threads=None)
    model.keeps_logits = True  # as on a GPU, also when the processor stands in for one
    return model


def make_runtime(target: Model, draft: Model, *others: Any) -> Runtime:
    words = models.WordLevel({f"w{i}": i for i in range(target.info.vocab_size)}, "w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    drafters = [*others, ModelDrafter("model", draft, target.info.vocab_size)]
    return Runtime(Settings(), target, Codec.from_transformers(tokenizer, "random"), drafters)


def answer(runtime: Runtime, seed: int, gamma: int, /, **options: Any) -> Reply:
    runtime.forget()
    prompt = np.random.default_rng(seed).integers(256, size=PROMPT_TOKENS).tolist()
    request = runtime.prepare(prompt, Options(max_tokens=REPLY_TOKENS, **options))
    return runtime.finish(replace(request, gamma=gamma)).reply


@torch.inference_mode()
def shortfall(module: Any, reply: Reply) -> float:
    """The most that a token of the reply trails the best, in transformers' own uncached pass."""
    ids = torch.tensor([reply.prompt_token_ids + reply.token_ids], device=module.device)
    logits = module(ids[:, :-1]).logits[0, -len(reply.token_ids) :].float()
    chosen, best = logits.gather(1, ids[0, -len(logits) :, None])[:, 0], logits.amax(1)
    return float(((best - chosen) / (best - logits.mean(1))).max())


def check_text(module: Any, target: Model, draft: Model, args: argparse.Namespace) -> bool:
    """A random draft is never right, and the target nearly always. `recycle` makes trees."""
    worst, accepted, drafted = [], 0, 0
    for label, model in (("a random draft", draft), ("the target as its own draft", target)):
        with make_runtime(target, model, RecycleDrafter(across_requests=False)) as runtime:
            pairs = [[answer(runtime, seed, g) for g in (0, GAMMA)] for seed in range(args.prompts)]
        same = sum(plain.token_ids == fast.token_ids for plain, fast in pairs)
        worst += [shortfall(module, reply) for pair in pairs for reply in pair]
        accepted += sum(fast.stats.accepted for _, fast in pairs)
        drafted += sum(fast.stats.drafted for _, fast in pairs)
        print(f"same text with {label}: {same} of {len(pairs)}")
    print(f"{accepted} of {drafted} guesses were accepted")
    print(
        f"a token trailed the best by at most {max(worst):.4f}, of {ROUNDING[args.dtype]} allowed"
    )
    return all(each <= ROUNDING[args.dtype] for each in worst) and 0 < accepted < drafted


def report_passes(label: str, model: Model, rows: Sequence[int]) -> None:
    passes = measure_passes(model, torch.get_num_threads()).passes
    times = (f"{each.rows}: {1e3 * each.median_s:.2f}" for each in passes if each.rows in rows)
    print(f"{label}, median ms by rows: {', '.join(times)}")


def report_host_work(target: Model, draft: Model, args: argparse.Namespace) -> None:
    spans: list[tuple[Model, float, float]] = []

    def timed(model: Model) -> Any:
        def forward(*arguments: Any, work: Any = model.forward, **options: Any) -> Any:
            start, output = perf_counter(), work(*arguments, **options)
            spans.append((model, start, perf_counter()))
            return output

        return patch.object(model, "forward", forward)

    with timed(target), timed(draft), make_runtime(target, draft) as runtime:
        for mode, options in MODES.items():
            rounds = []
            for seed in range(args.prompts):
                spans.clear()
                answer(runtime, seed, GAMMA, **options)
                outside = 0.0
                for (_, _, ended), (model, started, _) in pairwise(spans):
                    outside += started - ended
                    if model is target:
                        rounds.append(outside)
                        outside = 0.0
            print(f"a round outside the models, {mode}, γ = {GAMMA}: {1e3 * median(rounds):.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", choices=ROUNDING, default="bfloat16")
    parser.add_argument("--sizes", choices=SIZES, default="8B")
    parser.add_argument("--prompts", type=int, default=4)
    args = parser.parse_args()
    torch.manual_seed(0)
    vocab_size, *sizes = SIZES[args.sizes]
    modules = [make_module(vocab_size, each, args) for each in sizes]
    target, draft = map(adopt, modules)
    print(f"{args.sizes}, random weights in {args.dtype}, on {target.info.runs_on}")
    sound = check_text(modules[0], target, draft, args)
    report_passes("target", target, (1, 2, 4, 8, 16))
    report_passes("draft step", draft, (1, 4))
    report_host_work(target, draft, args)
    sys.exit(0 if sound else "gpu: the check of the text failed")


if __name__ == "__main__":
    try:
        main()
    except ForerunError as error:
        sys.exit(f"gpu: {error}")
