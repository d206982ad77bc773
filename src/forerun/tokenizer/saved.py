"""Reading a checkpoint's tokenizer files the way transformers combines them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from forerun.errors import ForerunError
from forerun.textfile import damaged, read_json_object, read_text

_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def read_tokenizer(folder: Path, name: str) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and tokenizer_config.json overlaid with the files that take precedence."""
    tokenizer = _parse(folder, name)
    model_config = _optional(folder / "config.json")
    config = _optional(folder / "tokenizer_config.json")
    added = {}
    if "added_tokens_decoder" not in config:  # the older layout
        config |= _optional(folder / "special_tokens_map.json")
        added = _optional(folder / "added_tokens.json")
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = read_text(folder / "chat_template.jinja")
    if not config.get("chat_template"):  # a multimodal model may keep it with its processor
        config["chat_template"] = _optional(folder / "chat_template.json").get("chat_template")
    if (path := folder / "additional_chat_templates" / "tool_use.jinja").exists():
        config["chat_template"] = _by_name(config["chat_template"]) | {"tool_use": read_text(path)}
    if config.get("tokenizer_class") not in _GENERIC_CLASSES:
        # A model's own tokenizer class knows these without being told; its config has their ids.
        for key in ("bos_token", "eos_token"):
            token_id = model_config.get(f"{key}_id")
            if isinstance(token_id, int) and 0 <= token_id < 1 << 32:
                config.setdefault(key, tokenizer.id_to_token(token_id))
    try:
        _add_listed_tokens(tokenizer, config, added)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ForerunError(
            f"The tokens listed in the tokenizer_config.json of {name} are malformed. "
            "Mend the file, or download it again."
        ) from error
    if model_config.get("model_type") == "llama":
        _follow_llama_settings(tokenizer, config)
    return tokenizer, config


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like."""
    extra = config.get("extra_special_tokens")
    entries = {key: value for key, value in config.items() if key.endswith("_token")}
    entries |= extra if isinstance(extra, Mapping) else {}
    return {key: text for key, value in entries.items() if (text := _content(value))}


def chat_templates(given: object, name: str) -> tuple[str | None, str | None]:
    """The default one, and any other that is for chats with tools."""
    templates = _by_name(given)
    default, for_tools = templates.get("default", templates), templates.get("tool_use")
    if default and not isinstance(default, str):
        raise ForerunError(
            f"The chat_template of {name} is neither text nor a list with one named 'default'. "
            "Put the template in chat_template.jinja."
        )
    has_text = isinstance(default, str) and default.strip()
    return default if has_text else None, for_tools if is_jinja(for_tools) else None


def _by_name(templates: object) -> dict[str, Any]:
    """A model may have one template, or several."""
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        return {str(entry.get("name")): entry.get("template") for entry in templates}
    return templates if isinstance(templates, dict) else {"default": templates}


def _parse(folder: Path, name: str) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise ForerunError(
            f"{name} has no tokenizer.json. Copy in the one of the model it was made from, or "
            "write one with transformers' AutoTokenizer.save_pretrained."
        )
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
        tokenizer.encode("")  # a broken post-processor shows only when it runs
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is no Exception, and its class has no module
        fault = f"is damaged, or too new for the tokenizers package ({str(error)[:200]!r})"
        raise damaged(path, fault) from error
    return tokenizer


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, Mapping) else token
    return content if isinstance(content, str) else None


def _add_listed_tokens(
    tokenizer: Tokenizer, config: Mapping[str, Any], older: Mapping[str, Any]
) -> None:
    """Fine-tunes often list new tokens only in their config, or in `older`: added_tokens.json."""
    special = [
        *named_tokens(config).values(),
        *map(_content, config.get("additional_special_tokens") or ()),
        *map(_content, config.get("extra_special_tokens") or ()),
    ]
    entries = config.get("added_tokens_decoder") or {
        str(i): {"content": text, "special": text in special}
        for text, i in older.items()
        if tokenizer.token_to_id(text) is None
    }
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    known = tokenizer.get_added_tokens_decoder()
    listed = {
        int(key): AddedToken(entry["content"], **{f: entry[f] for f in flags if f in entry})
        for key, entry in entries.items()
    }
    tokenizer.add_tokens(
        [listed[i] for i in sorted(listed) if repr(known.get(i)) != repr(listed[i])]
    )
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    # A token outside the vocabulary has no embedding, so it stays text.
    tokenizer.add_special_tokens(
        [t for t in special if t and t not in added and tokenizer.token_to_id(t) is not None]
    )


def _follow_llama_settings(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    """Where a SentencePiece vocabulary gets a leading space is set by the config, not the file."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "always" if config.get("legacy") else "first"
        if config.get("add_prefix_space") is False:
            scheme = "never"
            # No space is added, so none may be stripped.
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            tokenizer.decoder = decoders.Sequence(steps)
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def is_jinja(template: object) -> bool:
    """As opposed to the name of a template, or of its file."""
    return isinstance(template, str) and ("{{" in template or "{%" in template)
