"""Nothing that Python passes to the kernels may crash it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from forerun import _kernels
from forerun._kernels import CacheShape, Dtype, Epilogue, Matrix, Norm, Pages, Program, Rope
from forerun.backends.native.matrix import multiply, pack

SHAPE = CacheShape([(1, 8)], Dtype.f16)
ROPE = Rope([1.0] * 4)


def ones(*shape):
    return np.ones(shape, np.float32)


def program():
    made = Program(SHAPE)
    x, qkv = made.buffer(8), made.buffer(96)
    made.embed(pack(ones(10, 8), "f32"), x)
    made.linear(pack(ones(96, 8), "q8"), x, qkv, Epilogue.store)
    made.attention(qkv, x, 0, 1, 1.0, ROPE, 3)
    made.select(x)
    return made


def run(committed=0, parents=(-1,), tokens=(1,), rows=(0,), out=None, shape=SHAPE, threads=1):
    out = ones(1, 8) if out is None else out
    program().run([(Pages(shape), committed, parents, tokens, rows)], [(0, out)], threads)
    return out


def fill(size=256, dtype=Dtype.f32, half=0, step=1, memory=None):
    memory = _kernels.allocate(576) if memory is None else memory
    Matrix(memory, Dtype.q4, 32, 2).fill(np.zeros(size, np.uint8), dtype, half, step)


def test_the_calls_below_work_with_good_arguments():
    fill()
    np.testing.assert_allclose(run(), 8, rtol=0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda: run(tokens=[10]),
        lambda: run(tokens=[-1]),
        lambda: run(tokens=[2**40]),
        lambda: run(tokens=[]),
        lambda: run(tokens=[1, 2]),
        lambda: run(parents=[0]),
        lambda: run(parents=[-2]),
        lambda: run(rows=[1]),
        lambda: run(rows=[0, 0]),
        lambda: run(committed=-1),
        lambda: run(committed=64),
        lambda: run(committed=2**31 - 1),
        lambda: run(out=ones(2, 8)),
        lambda: run(out=ones(1, 7)),
        lambda: run(out=np.ones((1, 8))),
        lambda: run(shape=CacheShape([(1, 4)], Dtype.f16)),
        lambda: run(threads=0),
        lambda: run(threads=10**6),
        lambda: program().run([(None, 0, [-1], [1], [])], [], 1),
        lambda: program().run([], [(5, ones(0, 8))], 1),
        lambda: program().run([], [(0, None)], 1),
        lambda: program().embed(None, 0),
        lambda: program().embed(pack(ones(10, 9), "f32"), 0),
        lambda: program().linear(pack(ones(8, 8), "f32"), 0, 1, Epilogue.store),
        lambda: program().linear(pack(ones(8, 8), "f32"), 0, 0, Epilogue.swiglu),
        lambda: program().linear(pack(ones(8, 8), "f32"), 0, 0, Epilogue.add, Norm(ones(7), 0)),
        lambda: program().attention(1, 0, 1, 1, 1.0, ROPE),
        lambda: program().attention(1, 0, 0, 2, 1.0, ROPE),
        lambda: program().select(-1),
        lambda: program().attention(1, 0, 0, 1, 1.0, Rope([1.0] * 5)),
        lambda: program().attention(1, 0, 0, 1, 1.0, Rope([], growth_period=0)),
        lambda: program().attention(1, 0, 0, 1, 1.0, ROPE, key_norm=Norm(ones(9), 0)),
        lambda: program().linear(pack(ones(32, 8), "f32"), 0, 1, Epilogue.store, first_column=96),
        lambda: program().linear(pack(ones(32, 8), "f32"), 0, 1, Epilogue.store, first_column=-32),
        lambda: program().linear(pack(ones(32, 8), "f32"), 0, 1, Epilogue.store, first_column=8),
        lambda: program().add_normalized(1, 0, Norm(ones(8), 0)),
        lambda: CacheShape([], Dtype.f16),
        lambda: CacheShape([(2**20, 2**20)], Dtype.f16),
        lambda: CacheShape([(1, 8)], Dtype.q8),
        lambda: Pages(SHAPE).fork(1),
        lambda: Pages(SHAPE).gather([0], 0),
        lambda: _kernels.packed_bytes(Dtype.f32, 0, 1),
        lambda: _kernels.allocate(2**64 - 1),
        lambda: fill(memory=_kernels.allocate(575)),
        lambda: fill(memory=np.frombuffer(bytes(576), np.uint8)),
        lambda: _kernels.packed_bytes(Dtype.f32, 1, 2**30),
        lambda: fill(size=255),
        lambda: fill(size=264),
        lambda: fill(dtype=Dtype.q8),
        lambda: fill(half=1),
        lambda: fill(step=2**31 - 1),
        lambda: multiply(pack(ones(4, 4), "f32"), ones(1, 5), 1),
        lambda: _kernels.top(ones(4), 0),
        lambda: _kernels.draw(ones(4) * 0, 0.5),
        lambda: _kernels.draw(ones(4) * np.nan, 0.5),
        lambda: _kernels.draw(ones(4), 1.0),
        lambda: _kernels.truncate(ones(4) * np.nan, 2, 0.5, 0),
        lambda: _kernels.truncate(ones(4) / 4, 2, 0.5, 2),
        lambda: _kernels.softmax(ones(4), 0.0),
        lambda: _kernels.use_instruction_set("abacus"),
    ],
)
def test_bad_arguments_raise(call):
    with pytest.raises((ValueError, TypeError)):
        call()


def test_random_calls_on_one_cache_either_work_or_raise():
    rng, made, pages, worked = np.random.default_rng(0), program(), Pages(SHAPE), 0
    for _ in range(3000):
        first, count = int(rng.integers(-2, 200)), int(rng.integers(1, 40))
        parents = [int(rng.integers(-1, i)) for i in range(count)]
        with suppress(ValueError):
            made.run([(pages, first, parents, [1] * count, [0])], [(0, ones(1, 8))], 2)
            pages.gather(sorted(rng.integers(first, first + 60, 3).tolist()), first)
            pages = pages.fork(int(rng.integers(0, 260)))
            worked += 1
    assert worked > 100


def test_callers_on_several_threads_share_the_pool():
    matrix, x = pack(ones(500, 64), "bf16"), ones(5, 64)
    with ThreadPoolExecutor(4) as pool:
        products = pool.map(lambda i: multiply(matrix, x * i, 1 + i % 5), range(200))
        assert all((product == 64 * i).all() for i, product in enumerate(products))


def test_an_idle_pool_sleeps():
    multiply(pack(ones(500, 64), "f32"), ones(5, 64), 4)
    time.sleep(0.2)
    used = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - used < 0.1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_a_pool_of_its_own():
    matrix, x = pack(ones(500, 64), "f32"), ones(5, 64)
    multiply(matrix, x, 2)
    if not (child := os.fork()):
        os._exit(0 if (multiply(matrix, x, 2) == 64).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
