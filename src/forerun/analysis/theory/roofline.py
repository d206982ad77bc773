"""How fast plain decoding can run on a machine, from sizes alone."""

from dataclasses import dataclass

from forerun.errors import ForerunError

_CACHE_BYTES = 2  # keys and values have 16 bits
_SMALLEST, _LARGEST = 1e-3, 1e24  # wide enough for any machine; keeps every quotient finite


@dataclass(frozen=True, kw_only=True)
class Workload:
    parameters: float
    bytes_per_weight: float
    bandwidth: float  # bytes a second
    flops: float  # operations a second
    layers: int | None = None
    kv_width: int | None = None  # KV heads × head size
    batch: int = 1
    context: int = 0  # tokens already in each request's cache

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            low = 0 if name == "context" else _SMALLEST
            if value is not None and not low <= value <= _LARGEST:
                least = "0 or more" if name == "context" else "a positive number"
                raise ForerunError(
                    f"--{name.replace('_', '-')} must be {least} up to {_LARGEST:g}, not {value}"
                )
        given = (self.layers is not None, self.kv_width is not None)
        if (any(given) or self.context) and not all(given):
            raise ForerunError("the cache's size needs both --layers and --kv-width, or --model")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    weight_bytes: float
    cache_bytes_per_token: int | None
    cache_bytes: int  # of the whole batch
    read_weights_s: float
    read_cache_s: float
    arithmetic_s: float
    token_s: float  # one pass, which gives each request a token
    tokens_per_s: float  # of the whole batch
    arithmetic_share: float
    compute_bound_rows: float  # the rows in a pass at which arithmetic takes as long as reading


def estimate(work: Workload) -> Estimate:
    """A pass reads all weights and caches once, and multiplies and adds each weight once a row.

    Reading and arithmetic overlap, so the slower of the two sets the time.
    """
    weight_bytes = work.parameters * work.bytes_per_weight
    per_token = 2 * (work.layers or 0) * (work.kv_width or 0) * _CACHE_BYTES  # a key and a value
    cache_bytes = per_token * work.context * work.batch
    reading_s = (weight_bytes + cache_bytes) / work.bandwidth
    row_s = 2 * work.parameters / work.flops
    token_s = max(reading_s, work.batch * row_s)
    return Estimate(
        weight_bytes=weight_bytes,
        cache_bytes_per_token=per_token or None,
        cache_bytes=cache_bytes,
        read_weights_s=weight_bytes / work.bandwidth,
        read_cache_s=cache_bytes / work.bandwidth,
        arithmetic_s=work.batch * row_s,
        token_s=token_s,
        tokens_per_s=work.batch / token_s,
        arithmetic_share=work.batch * row_s / token_s,
        compute_bound_rows=reading_s / row_s,
    )
