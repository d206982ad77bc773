import pytest

from forerun.analysis.roofline import Workload, estimate

A100 = {"parameters": 70e9, "bytes_per_weight": 2, "bandwidth": 2e12, "flops": 312e12}


def test_seventy_billion_weights():
    limit = estimate(Workload(**A100))
    assert limit.token_s == pytest.approx(0.070)
    assert round(limit.tokens_per_s) == 14
    assert round(1000 * limit.arithmetic_s, 2) == 0.45
    assert round(100 * limit.arithmetic_share, 2) == 0.64
    assert limit.compute_bound_rows == pytest.approx(156)


def test_the_cache_is_read_with_the_weights():
    limit = estimate(Workload(**A100, layers=80, kv_width=8192, context=2048))
    assert round(limit.cache_bytes / 1e9, 1) == 5.4
    assert round(1000 * limit.token_s, 1) == 72.7
    batch = estimate(Workload(**A100, layers=80, kv_width=8192, context=2048, batch=4))
    assert batch.cache_bytes == 4 * limit.cache_bytes


def test_a_large_batch_is_bound_by_arithmetic():
    limit = estimate(Workload(**A100, batch=312))
    assert limit.token_s == pytest.approx(0.140)
    assert limit.arithmetic_share == 1
    assert limit.tokens_per_s == pytest.approx(312 / 0.140)
