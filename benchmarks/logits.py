"""The largest difference between our f32 logits and transformers', on a model's real weights.

The two are loaded one after the other, so this needs memory for the model in f32 once.
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from forerun.analysis.bench.prompts import BUILT_IN
from forerun.arrays import Floats
from forerun.backends.prefill import prefill_logits
from forerun.backends.select import load_model
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.source import open_checkpoint
from forerun.settings import Settings

TOLERANCE = 1e-3


def ours(checkpoint: Checkpoint, tokens: list[int]) -> Floats:
    model = load_model(checkpoint, Settings(backend="native"), "f32")
    return np.concatenate(list(prefill_logits(model, model.new_cache(), tokens)))


@torch.inference_mode()
def theirs(checkpoint: Checkpoint, tokens: list[int]) -> Floats:
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    text = "\n\n".join(str(item.prompt) for item in BUILT_IN)
    codec = checkpoint.codec()
    tokens = codec.opened(codec.encode(text))[: args.tokens]
    actual, expected = ours(checkpoint, tokens), theirs(checkpoint, tokens)
    difference = np.abs(actual - expected).max()
    same = (actual.argmax(1) == expected.argmax(1)).sum()
    print(
        f"largest difference {difference:.1e}, on logits up to {np.abs(expected).max():.0f}; "
        f"the same first choice at {same} of {len(tokens)} positions"
    )
    if not difference < TOLERANCE:
        raise SystemExit(f"that is over the tolerance of {TOLERANCE}")


if __name__ == "__main__":
    main()
