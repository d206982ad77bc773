"""Load a model through transformers, or adopt one that the caller holds."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import logging as reporting

from forerun.backends.torch.device import find_device, using_threads, within_memory
from forerun.checkpoint.interface import Checkpoint
from forerun.errors import ForerunError, log
from forerun.settings import Settings

if TYPE_CHECKING:
    from forerun.backends.torch.model import TorchModel

_DTYPES = {"auto": "auto", "f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tekken.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)
_SMALLER_MODEL = "choose a smaller model or --dtype bf16, or another --device"


def load_model(
    checkpoint: Checkpoint, settings: Settings, dtype: str, threads: int
) -> "TorchModel":
    place = find_device(settings.device or "cpu")
    source = _source(checkpoint, settings.trust_remote_code)
    auto_class = _auto_class(checkpoint, settings.trust_remote_code)
    weights = checkpoint.weights()  # downloads them, and names a missing or damaged file

    def read() -> Any:
        config = transformers.AutoConfig.from_pretrained(**source)
        config._attn_implementation = None  # a config could name a kernel to download and run
        return auto_class.from_pretrained(
            **source,
            config=config,
            dtype=_DTYPES[dtype],
            device_map=None if place.type == "cpu" else {"": place},
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            output_loading_info=True,
        )

    with explained(f"transformers cannot load {checkpoint.name}"):
        module, report = within_memory(read, _SMALLER_MODEL)
    _check_report(checkpoint.name, report)
    model = _fit(module, checkpoint.name, threads, settings.context)
    if model.info.on_cpu:  # where transformers maps the files, unless it converts them
        model.info = replace(model.info, files=tuple({each.path for each in weights.values()}))
    return model


def wrap_model(model: Any, *, threads: int | None, context: int | None = None) -> "TorchModel":
    """A `Model` over the caller's weights. Their object, its config and its mode do not change."""
    model = _without_peft(getattr(model, "_orig_mod", model))  # past torch.compile's wrapper
    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise ForerunError(
            f"the model must be a hub id, a folder or a transformers model, not {kind}"
        )
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ForerunError(f"{kind} is not a causal language model; load with AutoModelForCausalLM")
    fitted = _fit(model, model.name_or_path or kind, threads, context)
    # torch counts each tensor's changes in place, such as an optimiser's steps, but not those
    # made through `.data`. After those, a move or a switch of adapters, the caller loads again.
    weights = [weight for weight in model.parameters() if not weight.is_inference()]
    fitted.info = replace(fitted.info, version=lambda: sum(each._version for each in weights))
    return fitted


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """A transformers tokenizer, for a checkpoint without tokenizer.json."""
    files = [checkpoint.fetch(name) for name in _TOKENIZER_FILES if checkpoint.has(name)]
    if not (files or trust_remote_code or checkpoint.has("tokenizer.json")):
        # transformers would make an empty tokenizer.
        raise ForerunError(f"{checkpoint.name} has no tokenizer.json; save its tokenizer beside it")
    with explained(f"transformers cannot load the tokenizer of {checkpoint.name}"):
        return transformers.AutoTokenizer.from_pretrained(**_source(checkpoint, trust_remote_code))


def _fit(module: Any, name: str, threads: int | None, context: int | None) -> "TorchModel":
    # Here, so that loading only a tokenizer does not import the code of transformers' models.
    from forerun.backends.torch.probe import fit_model

    count = threads or torch.get_num_threads()
    with explained(f"{name} fails on a trial pass"), using_threads(count):
        return within_memory(lambda: fit_model(module, name, count, context), _SMALLER_MODEL)


def _source(checkpoint: Checkpoint, trust_remote_code: bool) -> dict[str, Any]:
    """Arguments of `from_pretrained`. Only remote code needs files that we do not fetch."""
    by_id = trust_remote_code and not os.path.isdir(os.path.expanduser(checkpoint.name))
    return {
        "pretrained_model_name_or_path": checkpoint.name if by_id else str(checkpoint.folder),
        "trust_remote_code": trust_remote_code,
        **({"revision": checkpoint.folder.name} if by_id else {}),
    }


def _auto_class(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """The class of transformers that loads this architecture."""
    name, config = checkpoint.name, checkpoint.config
    model_type = str(config.get("model_type"))
    if config.get("is_encoder_decoder"):
        raise ForerunError(f"{name} is an encoder-decoder; choose a causal language model")
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    if not config.get("auto_map"):
        sees_images = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        if sees_images and "text_config" in config:
            return transformers.AutoModelForImageTextToText  # which is given text alone
        raise ForerunError(
            f"transformers {transformers.__version__} has no causal language model of the type "
            f"{model_type!r:.60}, which {name} is; choose another model, or upgrade transformers"
        )
    if not trust_remote_code:
        raise ForerunError(
            f"{name} needs to run code of its own; read it, then pass --trust-remote-code"
        )
    return transformers.AutoModelForCausalLM


def _check_report(name: str, report: Mapping[str, Any]) -> None:
    """transformers fills missing and misshapen weights with random numbers, and only warns."""
    remedy = "use the config.json that was saved with these weights"
    if missing := report["missing_keys"]:
        raise ForerunError(f"the weights of {name} have no tensor {min(missing)}; {remedy}")
    if mismatched := report["mismatched_keys"]:
        tensor, stored, implied = min(mismatched)
        raise ForerunError(
            f"{name} stores {tensor} with the shape {tuple(stored)}, but its config.json implies "
            f"{tuple(implied)}; {remedy}"
        )
    if unused := report["unexpected_keys"]:
        log.warning(f"{name} has tensors that its model does not use, such as {min(unused)!r}")


def _without_peft(model: Any) -> Any:
    """The model inside a PEFT wrapper. Adapters such as LoRA live in its layers, so they stay."""
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    in_wrapper = (
        config.is_prompt_learning
        or config.peft_type in ("POLY", "XLORA")
        or getattr(config, "alora_invocation_tokens", None)
    )
    if in_wrapper:
        raise ForerunError(
            f"this {type(config).__name__} adapter works outside the model's layers, where Forerun "
            "cannot apply it; use an adapter such as plain LoRA"
        )
    return model.get_base_model()


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Hold back transformers' progress bars and advice, and make its exceptions one line."""
    verbosity = reporting.get_verbosity()
    reporting.set_verbosity(reporting.log_levels["critical"])
    hook = reporting.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **{**options, "disable": True})
    )
    try:
        yield
    except ForerunError:
        raise
    except Exception as error:  # each architecture and quantiser has exceptions of its own
        cause = " ".join(str(error).split())[:300]
        raise ForerunError(f"{failure} ({type(error).__name__}: {cause})") from error
    finally:
        reporting.set_tqdm_hook(hook)
        reporting.set_verbosity(verbosity)
