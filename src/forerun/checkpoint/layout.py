"""Which files make up a checkpoint, and what to say of those that are missing or not used."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from forerun.checkpoint.gguf import files as gguf_files
from forerun.errors import ForerunError
from forerun.models.drafts.recognise import drafter_kind
from forerun.text.files import read_json_object, read_text, replacement_advice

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
# Read only to see whether they agree with the files that are used.
OLDER_FILES = ("chat_template.json", "added_tokens.json")

HEADS_FILE = "medusa_lm_head.safetensors"
_PICKLED = "pytorch_model.bin"
_PICKLED_HEADS = "medusa_lm_head.pt"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_SHARD = re.compile(r"model[^/]*-\d+-of-\d+\.safetensors")
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.\w+|.+\.(model|tiktoken)")


def read_index(path: Path) -> list[str]:
    """The names of the shards."""
    placement = read_json_object(path).get("weight_map")
    if not isinstance(placement, dict) or not placement:
        raise ForerunError(f"{path} has no weight_map. {replacement_advice(path)}")
    shards = sorted(set(map(str, placement.values())))
    for shard in shards:
        relative = PurePosixPath(shard)
        outside = relative.is_absolute() or ".." in relative.parts or "\\" in shard
        if outside or relative.suffix != ".safetensors" or not shard.isprintable():
            raise ForerunError(
                f"{path} names {shard!r:.100}, which is not a safetensors file in the model's "
                f"folder. {replacement_advice(path)}"
            )
    return shards


def has_config(folder: Path, files: Collection[str]) -> bool:
    return (folder / CONFIG).is_file()


def is_whole(folder: Path, files: Collection[str]) -> bool:
    """Whether a checkpoint made of `files` would load from `folder` with no download."""
    needed = [CONFIG, *(name for name in SMALL_FILES if name in files)]
    if HEADS_FILE in files:
        needed.append(HEADS_FILE)
    elif not any(map(_VOCABULARY.fullmatch, files)) and not _is_drafter(folder):
        return False
    elif WEIGHTS in files:
        needed.append(WEIGHTS)
    else:
        try:
            needed += read_index(folder / INDEX)
        except ForerunError:
            return False
    return all((folder / name).is_file() for name in needed)


def _is_drafter(folder: Path) -> bool:
    """One that reads the target's states has no tokenizer."""
    try:
        return drafter_kind(read_json_object(folder / CONFIG)) is not None
    except ForerunError:
        return False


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


def unused_files(folder: Path, files: Collection[str]) -> Iterator[str]:
    """Files that would change the answer if they were used. Each finishes "X has ..."."""
    others = sorted(name for name in files if name.endswith(".safetensors") and name != WEIGHTS)
    if WEIGHTS in files and others and (INDEX in files or any(map(_SHARD.fullmatch, others))):
        shards = f"the shards of {INDEX}" if INDEX in files else "shards"
        yield (
            f"both {WEIGHTS} and {shards}, and only {WEIGHTS} is used, as in transformers. Delete "
            "whichever is out of date."
        )
    if adapter := [name for name in _ADAPTER if name in files]:
        yield (
            f"a PEFT adapter ({', '.join(adapter)}), which is not used unless the torch back end "
            "loads a folder with peft installed. Merge it with merge_and_unload."
        )
    if "chat_template.json" in files and not _repeats_template(folder):
        yield (
            "chat_template.json, which is not used. To use its template, save that as "
            "chat_template.jinja."
        )
    if "added_tokens.json" in files and (token := _unknown_added_token(folder)):
        yield (
            f"added_tokens.json, which is not used, and tokenizer.json lacks its {token!r:.60}. "
            "Save the tokenizer again with transformers' save_pretrained."
        )
    subfolders = {name.partition("/")[0] for name in files}
    if "additional_chat_templates" in subfolders:
        yield (
            "additional_chat_templates/, which is not used. To use one of its templates, save "
            "that as chat_template.jinja."
        )
    if "custom_generate" in subfolders:
        yield "custom_generate/, a decoding loop that is not used. Only transformers can run it."


def _repeats_template(folder: Path) -> bool:
    """Multimodal checkpoints hold a copy of the template for their processor."""
    try:
        template = read_json_object(folder / "chat_template.json").get("chat_template")
        if (folder / "chat_template.jinja").exists():
            return template == read_text(folder / "chat_template.jinja")
        return template == read_json_object(folder / "tokenizer_config.json").get("chat_template")
    except ForerunError:
        return False


def _unknown_added_token(folder: Path) -> str | None:
    """transformers reads added_tokens.json if tokenizer_config.json lists no tokens."""
    try:
        if "added_tokens_decoder" in read_json_object(folder / "tokenizer_config.json"):
            return None
        added = read_json_object(folder / "added_tokens.json")
        text = read_text(folder / "tokenizer.json")  # searched, since parsing it again is slow
    except ForerunError:
        return None
    for token in added:
        if json.dumps(token, ensure_ascii=False) not in text and json.dumps(token) not in text:
            return token
    return None
