import numpy as np
import pytest

from forerun import _kernels
from forerun.backends.native.matrix import BYTES_PER_WEIGHT, multiply, pack
from tests.native import DTYPES, assert_same_bits, instruction_set

# Relative root-mean-square error against float64: the formats' rounding of normal numbers.
ERRORS = {"f32": 1e-6, "f16": 3e-4, "bf16": 3e-3, "q8": 9e-3, "q5": 0.045, "q4": 0.09}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(200, 33), (47, 256), (96, 700)])
def test_products_are_close_to_double_precision(dtype, shape):
    weights, x = normal(*shape), normal(20, shape[1], seed=1)
    exact = x.astype(np.float64) @ weights.T.astype(np.float64)
    error = multiply(pack(weights, dtype), x, 1) - exact
    assert np.linalg.norm(error) < ERRORS[dtype] * np.linalg.norm(exact)


@pytest.mark.parametrize("name", _kernels.instruction_sets())
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tile_gives_the_bits_of_the_reference(name, dtype):
    weights, x = normal(70, 300), normal(110, 300, seed=1)
    weights[3], weights[5], weights[7, :32], x[2], x[4] = 0, 1e-38, 3e4, 0, 1e-20
    weights[9], x[6] = weights[9] * 1e-6, x[6] * 1e-14  # subnormal in f16, and tiny products
    weights[11], x[8] = -1, -1  # every byte at its limit, where 16-bit sums could saturate
    with instruction_set("portable"):
        matrix = pack(weights, dtype)
        expected = np.concatenate([multiply(matrix, row[None], 1) for row in x])
    with instruction_set(name):
        matrix = pack(weights, dtype)
        for rows in [*range(1, 27), 96, 110]:
            assert_same_bits(multiply(matrix, x[:rows], 1 + rows % 3), expected[:rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_reaches_its_own_outputs_and_no_others(dtype):
    weights, x = normal(40, 64), normal(3, 64)
    weights[7, 5], x[1, 40] = np.nan, np.nan
    expected = np.zeros((3, 40), bool)
    expected[:, 7] = expected[1] = True
    for name in _kernels.instruction_sets():
        with instruction_set(name):
            assert (np.isnan(multiply(pack(weights, dtype), x, 1)) == expected).all()


def test_f16_rounds_as_numpy_does_and_saturates():
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, -np.nextafter(ties, 1), np.float32([7e4, -1e30])])
    expected = values.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    for name in _kernels.instruction_sets():
        with instruction_set(name):
            stored = multiply(pack(values[:, None], "f16"), np.ones((1, 1), np.float32), 1)
            np.testing.assert_array_equal(stored[0], expected)


def test_blocks_have_the_sizes_of_q8_0_q5_0_and_q4_0():
    sizes = {dtype: pack(normal(32, 32), dtype).nbytes // 32 for dtype in DTYPES}
    assert sizes == {"f32": 128, "bf16": 64, "f16": 64, "q8": 34, "q5": 22, "q4": 18}
    assert sizes == {dtype: 32 * size for dtype, size in BYTES_PER_WEIGHT.items()}


@pytest.mark.parametrize("name", _kernels.instruction_sets())
def test_neighbours_that_round_up_together_do_not_overflow_16_bits(name):
    """AVX2 adds two products of bytes in 16 bits, and the top level of q8 is 255."""
    weights = np.full((32, 32), 127, np.float32)
    weights[:, 0] = -128
    first = np.linspace(0, 127, 509, dtype=np.float32)
    x = np.tile(np.stack([first, 127 - first], axis=1), 16)
    x = np.concatenate([x, -x, x * np.tile(np.float32([1, -1]), 16)])
    with instruction_set("portable"):
        expected = multiply(pack(weights, "q8"), x, 1)
    with instruction_set(name):
        assert_same_bits(multiply(pack(weights, "q8"), x, 1), expected)
    np.testing.assert_allclose(expected, x @ weights.T, atol=16 * 128)  # half a level for each
