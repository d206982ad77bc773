"""The C++ kernels. The headers in csrc/ describe them."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.arrays import Floats

PANEL: int
PAGE: int

class Dtype(enum.Enum):
    f32 = 0
    bf16 = 1
    f16 = 2
    q8 = 3
    q4 = 4
    q4_1 = 5
    q5_1 = 6
    q4_k = 7
    q5_k = 8
    q6_k = 9
    iq4 = 10
    mxfp4 = 11

class Quant(enum.Enum):
    q8_0 = 0
    q4_0 = 1
    q4_1 = 2
    q5_0 = 3
    q5_1 = 4
    q4_k = 5
    q5_k = 6
    q6_k = 7
    iq4_nl = 8
    iq4_xs = 9
    mxfp4 = 10
    @property
    def block_inputs(self) -> int: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def dtype(self) -> Dtype: ...

class Epilogue(enum.Enum):
    store = 0
    add = 1
    swiglu = 2
    geglu = 3
    silu_times = 4
    gelu_times = 5

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def memory_bandwidth(nbytes: int, threads: int, /) -> float: ...
def allocate(nbytes: int, /) -> NDArray[np.uint8]: ...
def packed_bytes(dtype: Dtype, outputs: int, inputs: int, /) -> int: ...

class Matrix:
    def __init__(
        self, memory: NDArray[np.uint8], dtype: Dtype, outputs: int, inputs: int
    ) -> None: ...
    @property
    def outputs(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def fill(
        self, raw: NDArray[np.uint8], source: Dtype | Quant, first_half: int, step: int, /
    ) -> None: ...
    def multiply(self, x: Floats, out: Floats, threads: int) -> None: ...

class CacheShape:
    def __init__(self, heads_and_sizes: Sequence[tuple[int, int]], dtype: Dtype, /) -> None: ...
    @property
    def page_bytes(self) -> int: ...

class Pages:
    def __init__(self, shape: CacheShape, /) -> None: ...
    def fork(self, slots: int, /) -> Pages: ...
    def shrink(self, slots: int, /) -> None: ...
    def gather(self, slots: Sequence[int], first: int, /) -> None: ...

class Norm:
    def __init__(self, weight: Floats, eps: float, /) -> None: ...

class Rope:
    def __init__(
        self,
        frequencies: Sequence[float],
        scale: float = 1,
        query_growth: float = 0,
        growth_period: int = 1,
    ) -> None: ...

class Program:
    def __init__(self, cache: CacheShape, /) -> None: ...
    def buffer(self, width: int, /) -> int: ...
    def embed(self, table: Matrix, out: int, scale: float = 1) -> None: ...
    def linear(
        self,
        matrix: Matrix,
        source: int,
        out: int,
        epilogue: Epilogue,
        norm: Norm | None = None,
        bias: Floats | None = None,
        scale: float = 1,
        softcap: float = 0,
        first_column: int = 0,
    ) -> None: ...
    def attention(
        self,
        qkv: int,
        out: int,
        layer: int,
        heads: int,
        scale: float,
        rope: Rope,
        window: int = 0,
        softcap: float = 0,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None: ...
    def normalize(self, source: int, out: int, norm: Norm, /) -> None: ...
    def add_normalized(self, source: int, out: int, norm: Norm, /) -> None: ...
    def select(self, buffer: int, /) -> None: ...
    def run(
        self,
        # pages, committed, the parents of all pending tokens, the new tokens, logit rows
        segments: Sequence[tuple[Pages, int, Sequence[int], Sequence[int], Sequence[int]]],
        results: Sequence[tuple[int, Floats]],
        threads: int,
    ) -> None: ...

def softmax(scores: Floats, temperature: float, /) -> Floats: ...
def truncate(probs: Floats, top_k: int, top_p: float, min_p: float) -> None: ...
def top(probs: Floats, count: int, floor: float = 0) -> tuple[list[int], list[float]]: ...
def race(probs: Floats, key: int, count: int, /) -> tuple[list[int], list[float]]: ...
def draw(probs: Floats, uniform: float, /) -> int: ...
