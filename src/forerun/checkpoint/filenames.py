"""Which files make up a checkpoint, and what to say of those that are missing or not used."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from forerun.checkpoint.gguf import files as gguf_files
from forerun.checkpoint.hub import recorded_files
from forerun.errors import ForerunError
from forerun.models.drafter_kinds import drafter_kind
from forerun.textfile import damaged, read_json_object

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# Few models need these, so a cached snapshot counts as whole without them.
RARE_FILES = ("chat_template.json", "added_tokens.json", "additional_chat_templates/tool_use.jinja")
ADAPTER = "adapter_config.json"

HEADS_FILE = "medusa_lm_head.safetensors"
HINTS_FILE = "hints.safetensors"  # of a draft that was distilled across tokenizers
_PICKLED = "pytorch_model.bin"
_PICKLED_HEADS = "medusa_lm_head.pt"
_ADAPTER = (ADAPTER, "adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.\w+|.+\.(model|tiktoken)")


def weights_file(config: Mapping[str, Any], has_single: bool, model: str) -> str:
    """The one that transformers would read: a safetensors file, or an index of shards."""
    named = config.get("transformers_weights")
    if named is None:
        return WEIGHTS if has_single else INDEX
    if not _is_inside(str(named), ".safetensors", ".safetensors.index.json"):
        raise ForerunError(
            f"transformers_weights is {named!r:.100} in the config.json of {model}. Make it the "
            "name of a safetensors file or index in that folder."
        )
    return str(named)


def read_index(path: Path) -> list[str]:
    """The names of the shards."""
    placement = read_json_object(path).get("weight_map")
    if not isinstance(placement, dict) or not placement:
        raise damaged(path, "has no weight_map")
    names = sorted(set(map(str, placement.values())))
    for shard in names:
        if not _is_inside(shard, ".safetensors"):
            fault = f"names {shard!r:.100}, which is not a safetensors file in the model's folder"
            raise damaged(path, fault)
    return names


def _is_inside(name: str, *endings: str) -> bool:
    relative = PurePosixPath(name)
    outside = relative.is_absolute() or ".." in relative.parts or "\\" in name
    return not outside and name.endswith(endings) and name.isprintable()


def has_config(folder: Path, files: Collection[str]) -> bool:
    return (folder / CONFIG).is_file()


def is_whole(folder: Path, files: Collection[str]) -> bool:
    """Whether a checkpoint made of `files` would load from `folder` with no download."""
    try:
        config = read_json_object(folder / CONFIG)
        is_heads = (folder / HEADS_FILE).is_file()  # they may also lie unused beside a whole model
        # Drafters that read the target's states have no tokenizer. For any other model, only the
        # hub's listing can show that none is still to come.
        has_tokenizer = any(map(_VOCABULARY.fullmatch, files))
        if not (has_tokenizer or is_heads or drafter_kind(config) or recorded_files(folder)):
            return False
        weights = HEADS_FILE if is_heads else weights_file(config, WEIGHTS in files, folder.name)
        needed = read_index(folder / weights) if weights.endswith(".json") else [weights]
    except ForerunError:
        return False
    needed += (name for name in SMALL_FILES if name in files)
    return all((folder / name).is_file() for name in needed)


def diagnose(missing: str, files: Collection[str], *, on_hub: bool) -> str:
    """What the files are instead, and the remedy. It finishes the sentence "X has no Y"."""

    def first(*suffixes: str) -> str | None:
        return min((name for name in files if name.lower().endswith(suffixes)), default=None)

    if _PICKLED_HEADS in files and HEADS_FILE not in files and missing != CONFIG:
        how = _conversion(_PICKLED_HEADS, HEADS_FILE)
        return f", only Medusa heads as a pickle ({_PICKLED_HEADS}), {how}"
    if missing not in (CONFIG, WEIGHTS):
        return ". Download the whole model again."
    if any(name in files for name in _ADAPTER):
        return (
            ", only a PEFT adapter. Merge it into its base model with merge_and_unload, or pass "
            "the loaded model to forerun.load."
        )
    if on_hub and (quants := ", ".join(map(repr, gguf_files.quants(files)))):
        return f", only GGUF files. After the id, add a colon and one of {quants:.600}."
    if names := ", ".join(map(repr, gguf_files.models(files))):
        return f", only GGUF files. In place of the folder, give the path of one: {names:.600}."
    if missing == CONFIG:
        return ". Give the folder or hub id of a model in the transformers format."
    if HEADS_FILE in files:
        return ", only Medusa heads. Pass them as --draft, beside the model they were trained for."
    if found := first(".incomplete", ".part", ".crdownload"):
        return f", only an unfinished download ({found!r}). Download it again."
    if found := first(".safetensors"):
        return f" or {INDEX} to say what {found!r} is. Download the whole model again."
    if _PICKLED in files and not any(map(_VOCABULARY.fullmatch, files)):  # as EAGLE's are
        return f", only pickle weights, in {_PICKLED!r}, {_conversion(_PICKLED, WEIGHTS)}"
    if found := first(".bin", ".pt", ".pth", ".ckpt"):
        return (
            f", only pickle weights ({found!r}), which can run code and are never loaded. If you "
            "trust them, convert them to safetensors with transformers' save_pretrained."
        )
    if found := first(".npz"):
        return f", only MLX weights ({found!r}). Use the safetensors model they were made from."
    return ". Download the model's safetensors weights."


def _conversion(pickle: str, wanted: str) -> str:
    return (
        "which is never loaded. Put it in a folder with its config.json, and convert it there: "
        f"python -c \"import torch, safetensors.torch as s; s.save_file(torch.load('{pickle}', "
        f"'cpu', weights_only=True), '{wanted}')\""
    )
