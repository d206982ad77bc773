"""Mean KL divergence from bf16 of q8 and q4, or of a GGUF file, as llama-perplexity takes it.

That is over the second half of each 512-token chunk. The text is the start of the language
reference that comes with Python; --save-text writes it out for the other engine.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from forerun.arrays import Floats
from forerun.backends.interface import Model, chain
from forerun.backends.select import load_model
from forerun.checkpoint.source import open_checkpoint
from forerun.settings import DEFAULT_MODEL, Settings

CHUNK = 512


def logprobs(model: Model, tokens: list[int]) -> Floats:
    logits = model.forward([chain(model.new_cache(), tokens, range(CHUNK // 2, CHUNK - 1))]).logits
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", help="a quantisation of the model, in place of q8 and q4")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--save-text", type=Path)
    args = parser.parse_args()

    # Runs of spaces are folded, because tokenizers differ on them.
    text = " ".join(" ".join(topics.values()).split())[: args.chunks * CHUNK * 8]
    if args.save_text:
        args.save_text.write_text(text, encoding="utf-8")
    checkpoint = open_checkpoint(args.model)
    tokens = checkpoint.codec().encode(text)
    chunks = [tokens[i * CHUNK : (i + 1) * CHUNK] for i in range(args.chunks)]
    reference = None
    others = [(checkpoint, "q8"), (checkpoint, "q4")]
    if args.gguf:
        others = [(open_checkpoint(args.gguf), "auto")]
    for source, dtype in [(checkpoint, "bf16"), *others]:
        model = load_model(source, Settings(), dtype)
        scored = np.concatenate([logprobs(model, chunk) for chunk in chunks])
        reference = scored if reference is None else reference
        divergence = (np.exp(reference) * (reference - scored)).sum(axis=1)
        error = divergence.std() / np.sqrt(len(divergence))
        size = model.info.weight_bytes
        print(f"{model.info.dtype:5} {size:>14,} bytes  KL {divergence.mean():.5f} ± {error:.5f}")


if __name__ == "__main__":
    main()
