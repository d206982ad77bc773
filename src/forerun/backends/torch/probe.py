"""Find the fastest way to run a model that gives the model's own logits.

A list of architectures would be out of date with the next release of transformers, and says nothing
of remote code. So each runner in turn scores a few tokens, and has to agree with a plain pass.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from forerun.arrays import Floats
from forerun.backends.interface import NEWEST_FINAL, ModelInfo, Segment, chain
from forerun.backends.torch.device import OutOfMemoryError, free_bytes
from forerun.backends.torch.linear import speed_up_linears
from forerun.backends.torch.model import TorchModel
from forerun.backends.torch.network import Network, Scores, weight_bytes
from forerun.backends.torch.packed import PackedRunner
from forerun.backends.torch.padded import PaddedRunner
from forerun.backends.torch.recurrent import RecurrentRunner
from forerun.errors import ForerunError, log
from forerun.models.spec import FINAL

_DTYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_RUNNERS = (  # the fastest first
    PackedRunner,  # as for Llama, Gemma, GPT-2 and Mixtral
    partial(PaddedRunner, batches=True),  # BLOOM, Falcon, OPT, DeepSeek-V3
    partial(PaddedRunner, batches=False),  # RoFormer, BART's decoder
    partial(RecurrentRunner, resumes=True),  # Qwen3.5
    partial(RecurrentRunner, resumes=False),  # Mamba, Jamba
)


def fit_model(module: nn.Module, name: str, threads: int, context: int | None = None) -> TorchModel:
    """A `Model` that shares the weights of `module` and leaves it unchanged."""
    plain = Network(module, context)
    texts = _texts(plain.config.vocab_size)
    with torch.inference_mode():
        scores, _ = plain(texts, range(12), use_cache=False, taps=NEWEST_FINAL)
    expected = scores.logits.cpu().float().numpy().reshape(2, 6, -1)
    info = _describe(plain, scores, name, threads)
    # Rounding moves half-precision and quantised logits a little, and may flip an expert.
    exact = info.dtype == "f32" and not getattr(module, "is_quantized", False)
    tolerance = (1e-3 if plain.device.type == "cpu" else 1e-2) if exact else 0.25
    for make_runner in _RUNNERS:
        network = Network(module, context)
        speed_up_linears(network.module)
        try:
            runner = make_runner(network)
            info = replace(info, trees=runner.trees, rollback=runner.rollback)
            model = TorchModel(network, runner, info, threads)
            size = _check(model, texts, expected, tolerance)
        except OutOfMemoryError:
            raise
        except Exception as error:  # how a model objects to a runner is up to its code
            log.debug("%s does not suit a runner: %r", name, error)
            objection = " ".join(str(error).split())[:200]
            continue
        free = free_bytes(network.device)
        model.info = replace(info, cache_bytes_per_token=size, free_device_bytes=free)
        return model
    if not _agree(expected[0, :3], expected[1, :3], tolerance):  # where the texts are alike
        raise ForerunError(
            f"{name} is not a causal model: its logits change with later tokens; choose a decoder"
        )
    raise ForerunError(f"Forerun cannot run {name} over a cache ({objection}); use another model")


def _agree(logits: Floats, wanted: Floats, tolerance: float) -> bool:
    finite = np.isfinite(wanted)  # a NaN from the model itself is for a request to report
    wanted, logits = np.where(finite, wanted, 0), np.where(finite, logits, 0)
    # Clipped, since some models rule tokens out with the lowest float.
    spread = wanted.clip(-1e4).std(axis=1)
    return bool(((logits - wanted).std(axis=1) <= tolerance * spread + 1e-6).all())


def _texts(vocab_size: int) -> list[list[int]]:
    """Two texts of six tokens that share their first three."""
    ids = [(300 + 37 * index) % vocab_size for index in range(9)]
    return [ids[:6], ids[:3] + ids[6:]]


def _check(model: TorchModel, texts: list[list[int]], expected: Floats, tolerance: float) -> int:
    """Score both texts in pieces, in every way that the model claims. Returns bytes a token."""
    a, b = texts

    def compare(segments: list[Segment], *rows: tuple[int, int]) -> None:
        wanted = np.stack([expected[row] for row in rows])
        if not _agree(model.forward(segments).logits, wanted, tolerance):
            raise ValueError(f"the logits of rows {rows} differ from those of a plain pass")

    one, two = model.new_cache(), model.new_cache()
    compare([chain(one, a[:3], [1, 2]), chain(two, b[:1], [0])], (0, 1), (0, 2), (1, 0))
    one.commit([0, 1, 2])
    two.commit([0])
    if model.info.trees:
        first = Segment(one, [b[3], a[3], b[4], a[4]], [-1, -1, 0, 1], [1, 3])
        path = [1, 3]
    else:
        wrong = [b[5]] if model.info.rollback else []
        first, path = chain(one, a[3:5] + wrong, [0, 1]), [0, 1]
    compare([first, chain(two, b[1:5], [0, 3])], (0, 3), (0, 4), (1, 1), (1, 4))
    one.commit(path)
    compare([chain(one, a[5:], [0])], (0, 5))
    return one.bytes_per_token()


def _describe(network: Network, scores: Scores, name: str, threads: int) -> ModelInfo:
    device, dtype = network.device, network.module.dtype
    on_cpu = f"cpu, {threads} thread{'s' * (threads > 1)}"
    return ModelInfo(
        name=name,
        backend="torch",
        dtype=_DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch.")),
        device="cpu" if device.type == "cpu" else str(device),
        runs_on=on_cpu if device.type == "cpu" else str(device),
        vocab_size=scores.logits.shape[1],
        hidden_size=scores.states[FINAL].shape[1] if scores.states else 0,
        num_layers=network.num_layers,
        context=network.context,
        max_context=network.max_context,
        weight_bytes=weight_bytes(network.module),
        cache_bytes_per_token=1,
    )
