"""How fast plain decoding can run on a machine, from sizes alone."""

from dataclasses import dataclass, replace

from forerun.declared import Declared, number, option
from forerun.errors import ForerunError, UnsupportedError

_CACHE_BYTES = 2  # keys and values have 16 bits
_LARGEST = 1e24  # wide enough for any machine; keeps every quotient finite
_SIZE = number(1e-3, _LARGEST)
_COUNT = number(1, _LARGEST)


@dataclass(frozen=True, kw_only=True)
class Workload(Declared):
    """A model on a machine, which by default is an A100 with 80 GB."""

    parameters: float | None = option("Estimate for so many weights, such as 70B.", _SIZE, "NUMBER")
    bytes_per_weight: float | None = option(
        "The bytes that a weight takes. By default the model's own, or 2.", _SIZE, "X"
    )
    bandwidth: float = option("The bytes read in a second, such as 2T.", _SIZE, "NUMBER", 2e12)
    flops: float = option("The operations in a second, such as 312T.", _SIZE, "NUMBER", 312e12)
    layers: int | None = option("The model's layers, for the KV cache's size.", _COUNT, "N")
    kv_width: int | None = option("KV heads times head size, for the same.", _COUNT, "N")
    batch: int = option("How many requests are decoded together.", _COUNT, "N", 1)
    context: int = option("The tokens in each request's KV cache.", number(0, _LARGEST), "N", 0)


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


def with_sizes_of(model: str, work: Workload) -> Workload:
    """`work`, with the sizes that it lacks taken from the model's config.

    Of experts, it counts those that one token chooses, so a batch reads more than this says.
    """
    from forerun.checkpoint.source import open_checkpoint

    checkpoint = open_checkpoint(model, config_only=True)
    try:
        spec = checkpoint.spec
    except UnsupportedError as error:
        raise ForerunError(
            f"cannot count the weights of {model} from its config ({error.feature}); in place of "
            "--model, give --parameters, --layers and --kv-width"
        ) from None
    kv_values = sum(each.num_kv_heads * each.head_dim for each in spec.attentions)
    return replace(
        work,
        parameters=work.parameters or spec.active_parameters,
        bytes_per_weight=work.bytes_per_weight or checkpoint.bytes_per_weight(),
        layers=work.layers or len(spec.layers),
        kv_width=work.kv_width or max(1, kv_values // len(spec.layers)),
    )


def estimate(work: Workload) -> Estimate:
    """A pass reads all weights and caches once, and multiplies and adds each weight once a row.

    Reading and arithmetic overlap, so the slower of the two sets the time. This is a best case,
    without attention's arithmetic or recurrent states. Sliding windows are ignored.
    """
    if not (work.parameters and work.bytes_per_weight):
        raise ForerunError("the memory estimate needs a model's size; add --model or --parameters")
    if (work.layers or work.kv_width or work.context) and not (work.layers and work.kv_width):
        raise ForerunError("the cache's size needs both --layers and --kv-width, or --model")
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
