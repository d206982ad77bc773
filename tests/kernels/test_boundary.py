"""Nothing that Python passes to the kernels may crash it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from forerun import _kernels
from forerun._kernels import (
    Cache,
    CacheDtype,
    CacheShape,
    ConvolutionShape,
    DeltaShape,
    Dtype,
    Epilogue,
    KeysAndValues,
    Matrix,
    Norm,
    Program,
    Rope,
    Sight,
    Stores,
    Weighting,
)
from forerun.backends.native.matrix import multiply, pack

ROPE, CHOSEN = Rope([1.0] * 4), Weighting.softmax_of_chosen


def ones(*shape):
    return np.ones(shape, np.float32)


def shape(attention=(1, 8, 3), convolution=(8, 3), delta=(1, 2, 2, 2, False), dtype=CacheDtype.i16):
    parts = (KeysAndValues, attention), (ConvolutionShape, convolution), (DeltaShape, delta)
    return CacheShape(*([kind(*sizes)] if sizes else [] for kind, sizes in parts), dtype)


SHAPE, SLIDING = shape(), shape(convolution=None, delta=None)


def program(cache=SHAPE):
    """Its buffers are 0: x, 1: qkv, 2: gates, 3: a delta net's output, 4: scores and 5: routed."""
    made = Program(cache)
    x, qkv, gates, out, scores = map(made.buffer, (8, 96, 64, 4, 3))
    routed = made.buffer(8, 2)
    made.embed(pack(ones(10, 8), "f32"), x)
    made.linear(pack(ones(96, 8), "q8"), x, qkv, Epilogue.store)
    if cache is SHAPE:
        made.linear(pack(ones(64, 8), "q8"), x, gates, Epilogue.store)
        made.convolve(x, x, 0, ones(24), None, True)
        delta(made, x, gates, out)
    made.attention(qkv, x, 0, 1, 1.0, ROPE)
    made.select(x)
    made.linear(pack(ones(3, 8), "f32"), x, scores, Epilogue.store)
    made.route(scores, x, routed, 2, CHOSEN)
    made.linear(pack(ones(96, 8) / 8, "f32"), routed, routed, Epilogue.store, experts=3)
    made.mix(routed, x, 1.0)
    return made


def delta(made, qkv=0, gates=2, out=3, layer=0, rates=2):
    norms = [Norm(ones(2), 1e-6)] * 3
    made.delta(qkv, gates, out, layer, -ones(rates), ones(2), *norms)


def run(
    parents=(-1,),
    tokens=(1,),
    rows=(0,),
    out=None,
    cache=None,
    threads=1,
    then=None,
    inputs=(),
    taps=(),
):
    out, made = ones(1, 8) if out is None else out, program()
    if then:
        then(made)
    made.run([(cache or Cache(SHAPE), parents, tokens, rows)], [(0, out)], threads, inputs, taps)
    return out


def holding(length, cache=SHAPE):
    held = Cache(cache)
    program(cache).run([(held, range(-1, length - 1), [1] * length, [])], [], 1)
    held.commit(range(length), 1)
    return held


def fill(size=256, dtype=Dtype.f32, half=0, step=1, memory=None):
    memory = _kernels.allocate(576) if memory is None else memory
    Matrix(memory, Dtype.q4, 32, 2).fill(np.zeros(size, np.uint8), dtype, half, step)


def test_the_calls_below_work_with_good_arguments():
    fill()
    np.testing.assert_allclose(run(), 16, rtol=0.01)
    assert holding(200, SLIDING).fork(190).length == 190


@pytest.mark.parametrize(
    "call",
    [
        lambda: run(tokens=[10]),
        lambda: run(taps=[(0, ones(1, 8))]),
        lambda: run(then=lambda made: made.tap(0), taps=[(0, ones(2, 8))]),
        lambda: run(then=lambda made: made.tap(0), taps=[(0, ones(1, 9))]),
        lambda: run(then=lambda made: made.tap(3), taps=[(-1, ones(1, 4))]),
        lambda: run(then=lambda made: made.attention(1, 0, 0, 1, 1.0, ROPE, sight=Sight.committed)),
        lambda: program().tap(6),
        lambda: program().paste(0, 1, 89, None),
        lambda: program().paste(0, 1, -1, None),
        lambda: program().paste(0, 0, 0, None),
        lambda: program().paste(0, 1, 0, Norm(ones(9), 1e-6)),
        lambda: program().attention(1, 0, 0, 0, 1.0, ROPE),
        lambda: pack(ones(10, 8), "q8").unpack([10], ones(1, 8), 1),
        lambda: pack(ones(10, 8), "q8").unpack([-1], ones(1, 8), 1),
        lambda: pack(ones(10, 8), "q8").unpack([1, 2], ones(1, 8), 1),
        lambda: run(tokens=[-1]),
        lambda: run(tokens=[2**40]),
        lambda: run(tokens=[]),
        lambda: run(tokens=[1, 2]),
        lambda: run(parents=[0]),
        lambda: run(parents=[-2]),
        lambda: run(rows=[1]),
        lambda: run(rows=[0, 0]),
        lambda: run(parents=[-1, 0]),
        lambda: run(inputs=[(0, ones(2, 8))]),
        lambda: run(inputs=[(0, ones(1, 9))]),
        lambda: run(inputs=[(9, ones(1, 8))]),
        lambda: run(out=ones(2, 8)),
        lambda: run(out=ones(1, 7)),
        lambda: run(out=np.ones((1, 8))),
        lambda: run(cache=Cache(SLIDING)),
        lambda: run(threads=0),
        lambda: run(threads=10**6),
        lambda: program().run([(None, [-1], [1], [])], [], 1),
        lambda: program().run([], [(6, ones(0, 8))], 1),
        lambda: program().run([], [(0, None)], 1),
        lambda: program().embed(None, 0),
        lambda: program().embed(pack(ones(10, 9), "f32"), 0),
        lambda: program().linear(pack(ones(8, 8), "f32"), 0, 1, Epilogue.store),
        lambda: program().linear(pack(ones(8, 8), "f32"), 0, 0, Epilogue.gated),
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
        lambda: program().attention(1, 0, 0, 1, 1.0, ROPE, sinks=ones(2)),
        lambda: program().attention(1, 0, 0, 1, 1.0, ROPE, stores=Stores.keys),
        lambda: program().convolve(0, 0, 1, ones(24), None, True),
        lambda: program().convolve(0, 0, 0, ones(16), None, True),
        lambda: program().convolve(0, 1, 0, ones(24), None, True),
        lambda: program().convolve(0, 0, 0, ones(24), ones(3), True),
        lambda: delta(program(), qkv=1),
        lambda: delta(program(), gates=0),
        lambda: delta(program(), out=0),
        lambda: delta(program(), layer=1),
        lambda: delta(program(), rates=0),
        lambda: program().route(4, 0, 5, 4, CHOSEN),
        lambda: program().route(4, 0, 5, 0, CHOSEN),
        lambda: program().route(4, 0, 0, 1, CHOSEN),
        lambda: program().route(4, 0, 5, 2, CHOSEN, ones(2)),
        lambda: program().linear(pack(ones(96, 8), "f32"), 5, 5, Epilogue.store, experts=2),
        lambda: program().linear(pack(ones(32, 8), "f32"), 5, 5, Epilogue.store, experts=-1),
        lambda: program().copy(0, 3, 5, 1.0),
        lambda: program().copy(0, 3, -1, 1.0),
        lambda: program().add(0, 1),
        lambda: program().buffer(8, 0),
        lambda: run(then=lambda made: made.route(4, 0, 5, 3, CHOSEN)),
        lambda: run(then=lambda made: made.copy(5, 0, 0, 1.0)),
        lambda: run(then=lambda made: made.mix(0, 5, 1.0)),
        lambda: run(then=lambda made: made.add(5, 0)),
        lambda: run(rows=[], out=ones(0, 8), then=delta),
        lambda: run(
            then=lambda made: made.linear(pack(ones(64, 8), "f32"), 5, 5, Epilogue.store, experts=2)
        ),
        lambda: shape(None, None, None),
        lambda: shape(attention=(2**20, 2**20, 0)),
        lambda: shape(attention=(1, 8, -1)),
        lambda: shape(convolution=(8, 0)),
        lambda: shape(convolution=(8, 65)),
        lambda: shape(delta=(2, 3, 2, 2, False)),
        lambda: shape(delta=(1, 1, 2**20, 2**20, False)),
        lambda: Cache(SHAPE).fork(1),
        lambda: Cache(SHAPE).commit([0], 1),
        lambda: holding(5).fork(4),
        lambda: holding(200, SLIDING).fork(100),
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


@pytest.mark.parametrize("kind", [SHAPE, SLIDING])
def test_random_calls_on_one_cache_either_work_or_raise(kind):
    rng, made, cache, worked = np.random.default_rng(0), program(kind), Cache(kind), 0
    for _ in range(1500):
        count, earlier = int(rng.integers(1, 40)), int(rng.integers(-9, 4))
        parents = [int(rng.integers(-1, i)) for i in range(count + max(0, earlier))]
        with suppress(ValueError):
            made.run([(cache, parents, [1] * count, [0])], [(0, ones(1, 8))], 2)
            cache = cache.copy() if rng.integers(2) else cache
            cache.commit(sorted(set(rng.integers(0, count + 1, 9).tolist())), 2)
            worked += 1
            cache = cache.fork(cache.length - int(rng.integers(-1, 9)))
    assert worked > 500
    assert cache.earliest > 64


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


def test_a_cache_gives_only_the_parts_that_it_has():
    layers = [_kernels.KeysAndValues(1, 8, 0), _kernels.KeysAndValues(1, 8, 70)]
    empty = _kernels.Cache(_kernels.CacheShape(layers, [], [], _kernels.CacheDtype.i16))
    cache = empty.extended(100).extended(200).cleared()
    assert (cache.length, cache.earliest) == (200, 197)
    assert not cache.whole_page(0).any() and not cache.sliding_page(199).any()
    for wrong in (
        empty.state,
        cache.state,
        lambda: empty.whole_page(0),
        lambda: cache.whole_page(-1),
        lambda: cache.whole_page(256),
        lambda: cache.sliding_page(127),
        lambda: cache.extended(200),
        lambda: cache.extended(2**31 - 1),
    ):
        with pytest.raises(ValueError):
            wrong()
