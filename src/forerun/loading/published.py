"""From a published drafter's files to its `DraftSpec`, checked against the target."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from forerun.checkpoint.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.weights import Weights
from forerun.errors import ForerunError, UnsupportedError
from forerun.loading.target import Target
from forerun.models.describe import describe
from forerun.models.drafts import assistant, dflash, eagle3, mtp
from forerun.models.drafts.recognise import ASSISTANT, DFLASH, DSPARK, EAGLE3, drafter_kind
from forerun.models.drafts.spec import DraftSpec, StepSpec
from forerun.models.fields import Fields
from forerun.models.multimodal import writer_config


class Published(NamedTuple):
    name: str
    spec: DraftSpec
    weights: Weights


def open_published(checkpoint: Checkpoint, target: Target) -> Published | None:
    """None if these are an ordinary model's files. A refusal comes before any large download."""
    name, kind = checkpoint.name, drafter_kind(checkpoint.config)
    if kind is None:
        return open_mtp(checkpoint, target) if _is_only_mtp(checkpoint) else None
    config, layers = Fields(checkpoint.config, name), target.model.info.num_layers
    spec: DraftSpec
    with _refusing_variants(name):
        if config.values.get("quantization_config") or config.values.get("quantization"):
            raise UnsupportedError("", "it is quantised, and --draft-dtype starts from floats")
        if kind == EAGLE3:
            spec = eagle3.describe(config, layers)
        elif kind in (DFLASH, DSPARK):
            spec = dflash.describe(config, layers)
        elif kind == ASSISTANT:
            spec = assistant.describe(config)
        else:
            raise UnsupportedError("", f"it is of the kind {kind}")
    _check_shape(name, spec, target)
    if not isinstance(spec, StepSpec):
        return Published(name, spec, checkpoint.weights())
    if kind == ASSISTANT:
        return Published(name, _attached(name, spec, target), checkpoint.weights())
    weights = checkpoint.weights()
    return Published(name, eagle3.as_stored(spec, weights), weights)


def open_mtp(checkpoint: Checkpoint, target: Target) -> Published | None:
    """The MTP layer in these files, if they have one."""
    config = writer_config(checkpoint.config, checkpoint.name)
    if config.values.get("model_type") not in mtp.FAMILIES:
        return None
    weights = checkpoint.weights()
    with _refusing_variants(checkpoint.name):
        found = mtp.describe(config, weights)
    if found is None:
        return None
    spec, prefix = found
    _check_shape(checkpoint.name, spec, target)
    others = {name for name in weights if not name.startswith(prefix)}
    return Published(checkpoint.name, spec, weights.without(others))


def _is_only_mtp(checkpoint: Checkpoint) -> bool:
    """As llama.cpp's mtp-*.gguf files are."""
    return (
        isinstance(checkpoint, GgufCheckpoint)
        and bool(checkpoint.config.get("mtp_num_hidden_layers"))
        and not any(name.startswith("blk.0.") for name in checkpoint.weights())
    )


@contextmanager
def _refusing_variants(name: str) -> Iterator[None]:
    """No other back end runs a drafter, so the usual remedy does not apply."""
    try:
        yield
    except UnsupportedError as error:
        raise ForerunError(
            f"Forerun does not compute the drafter in {name}: {error.feature}. Use another one; "
            "docs/models.md lists those that it runs."
        ) from None


def _check_shape(name: str, spec: DraftSpec, target: Target) -> None:
    wanted, info = spec.made_for, target.model.info
    for what, theirs, ours in (
        ("a width of {}", wanted.hidden_size, info.hidden_size),
        ("{} tokens", wanted.vocab_size, info.vocab_size),
        ("{} layers", wanted.num_layers or info.num_layers, info.num_layers),
    ):
        if theirs != ours:
            raise _another_target(name, spec, target, what.format(theirs), what.format(ours))
    if max(spec.taps) > info.num_layers:
        needed = f"at least {max(spec.taps)} layers"
        raise _another_target(name, spec, target, needed, str(info.num_layers))


def _attached(name: str, spec: StepSpec, target: Target) -> StepSpec:
    attached = None
    if target.text_config.values.get("model_type") in assistant.FAMILIES:
        attached = assistant.attached(spec, describe(target.config, target.model.info.name))
    if attached is None:
        raise _another_target(name, spec, target, "Gemma 4's KV cache", "one of another shape")
    return attached


def _another_target(
    name: str, spec: DraftSpec, target: Target, theirs: str, ours: str
) -> ForerunError:
    return ForerunError(
        f"The drafter {name} was made for {spec.made_for.name or 'a model'} with {theirs}, and "
        f"{target.model.info.name} has {ours}. Use a drafter that was trained for this model, or "
        "--draft auto."
    )
