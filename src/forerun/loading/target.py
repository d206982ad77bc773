"""The target as the choice of drafters sees it, which is the same whether or not it is loaded."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from forerun.backends import select
from forerun.backends.native.matrix import BYTES_PER_WEIGHT
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.weights import FLOATS
from forerun.drafters.siblings import parameters_read
from forerun.drafters.tapped.mtp import MtpLayer, find_mtp
from forerun.errors import ForerunError
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec


@dataclass(frozen=True)
class Target:
    name: str
    config: dict[str, Any]
    codec: Codec
    on_cpu: bool
    pass_bytes: float  # about the weights that one token reads, as loaded
    checkpoint: Checkpoint | None = None  # None for a model that the caller holds

    @classmethod
    def of(cls, checkpoint: Checkpoint, codec: Codec, settings: Settings) -> Self:
        try:
            count = parameters_read(checkpoint.config)
            size = count * checkpoint.bytes_per_weight()
        except ForerunError:  # only torch knows this model, so all its weights are taken as read
            tensors = checkpoint.weights().values()
            count = sum(math.prod(tensor.shape) for tensor in tensors)
            size = sum(path.stat().st_size for path in {tensor.path for tensor in tensors})
        if settings.dtype in FLOATS or (settings.dtype != "auto" and not checkpoint.quantized):
            size = count * BYTES_PER_WEIGHT[settings.dtype]
        on_cpu = not select.is_gpu(settings.device)
        return cls(checkpoint.name, checkpoint.config, codec, on_cpu, size, checkpoint)

    @cached_property
    def mtp(self) -> MtpLayer | None:
        return find_mtp(self.checkpoint) if self.checkpoint else None


def load_codec(checkpoint: Checkpoint, trust_remote_code: bool) -> Codec:
    if checkpoint.is_gguf or checkpoint.has("tokenizer.json") or not select.has_torch():
        return checkpoint.codec()
    from forerun.backends.torch.loading import load_tokenizer

    return Codec.from_transformers(load_tokenizer(checkpoint, trust_remote_code), checkpoint.name)
