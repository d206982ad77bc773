"""Each family through llama.cpp's own converter, and each type through its own quantiser.

    python -m benchmarks.gguf_families CONVERT_HF_TO_GGUF_PY LLAMA_QUANTIZE

The checkpoints are tiny and random. The status is 1 if any result is off.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from tests.checkpoint.gguf.test_models import LLAMA_3, YARN
from tests.checkpoint.gguf.test_tokenizers import trained
from tests.kernels.test_quants import repack, unpack
from tests.native import open_model, random_tokens, score
from tests.tiny import FAMILIES
from tests.tiny_gguf import QUANTS, WIDE, make_original

TOKENS = random_tokens(100)
CLASSES = {"smollm3": "SmolLM3ForCausalLM", "gemma3_text": "Gemma3ForCausalLM"}
# Gemma's converter knows only the usual pattern of windows.
CASES = {family: (family, {}) for family in FAMILIES} | {
    "gemma3_text": ("gemma3_text", {"sliding_window_pattern": 6, "num_hidden_layers": 7}),
    "llama, Llama 3's RoPE": ("llama", {"rope_scaling": LLAMA_3, "tie_word_embeddings": True}),
    "qwen3, YaRN": ("qwen3", {"rope_scaling": YARN}),
}


def run(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if done.returncode:
        sys.exit((done.stdout + done.stderr)[-2000:])


def converted(converter: Path, folder: Path, family: str, *flags: str, **config: object) -> Path:
    classes = [CLASSES.get(family, f"{family.capitalize()}ForCausalLM")]
    make_original(folder, family, vocab_size=512, architectures=classes, **config)
    # The converter takes any SentencePiece model, but only the tokenizer.json files that it knows.
    (folder / "tokenizer.model").write_bytes(trained(True)[0].serialized_model_proto())
    run(sys.executable, converter, folder, "--outtype=f32", f"--outfile={folder}.gguf", *flags)
    return Path(f"{folder}.gguf")


def families(converter: Path, work: Path) -> Iterator[bool]:
    fused = [("llama, --fuse-qkv", ("llama", {}))]
    for number, (name, (family, config)) in enumerate([*CASES.items(), *fused]):
        folder, flags = work / str(number), [word for word in name.split() if word[:2] == "--"]
        path = converted(converter, folder, family, *flags, **config)
        error = abs(score(open_model(path), TOKENS) - score(open_model(folder), TOKENS)).max()
        print(f"{name:24} logits differ by at most {error:.1e}", flush=True)
        yield bool(error < 1e-4)


def types(converter: Path, quantizer: Path, work: Path) -> Iterator[bool]:
    floats, path = converted(converter, work / "wide", "llama", **WIDE), work / "quantised.gguf"
    for kind in QUANTS:
        forced = ["--tensor-type", f"(attn|ffn)_={kind}", "--token-embedding-type", kind]
        run(quantizer, *forced, floats, path, "Q8_0")
        tensors = [t for t in gguf.GGUFReader(path).tensors if t.tensor_type.name == kind]
        equal = sum(
            np.array_equal(unpack(repack(t.data, kind)), gguf.dequantize(t.data, t.tensor_type))
            for t in tensors
        )
        exact, packed = (score(open_model(path, dtype), TOKENS) for dtype in ("f32", "auto"))
        error = np.linalg.norm(packed - exact) / np.linalg.norm(exact)
        print(f"{kind:7} {equal} of {len(tensors)} tensors equal; logits off by {error:.1%}")
        yield bool(equal == len(tensors) > 0 and error < 0.025)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", type=Path)
    parser.add_argument("quantizer", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        results = [*families(args.converter, work), *types(args.converter, args.quantizer, work)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
