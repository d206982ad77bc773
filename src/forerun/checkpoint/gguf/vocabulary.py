"""A GGUF file's tokenizer, chat template and the tokens that end a reply."""

import re
from functools import cached_property

from tokenizers import Tokenizer

from forerun.checkpoint.gguf.header import Header
from forerun.checkpoint.gguf.tokenizer import tokenizer_json
from forerun.models.fields import Fields
from forerun.models.gguf.config import model_name
from forerun.models.gguf.dialect import Dialect
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.ends import ENDS, TURN_ENDS
from forerun.tokenizer.saved import is_jinja

# Templates call tokens by the names on the left.
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_NO_TOKEN = 2**32 - 1  # -1, in files that have the key but no such token


class Vocabulary:
    """Nothing is built until it is asked for."""

    def __init__(self, header: Header, name: str, dialect: Dialect, vocab_size: int) -> None:
        self._header = header
        self._metadata = Fields(header.metadata, name, "header")
        self._dialect = dialect
        self._vocab_size = vocab_size

    @cached_property
    def codec(self) -> Codec:
        tokenizer = Tokenizer.from_str(self._header.kept("tokenizer", self._json))
        key = "tokenizer.chat_template"
        template = self._metadata.values.get(key, "")
        if not isinstance(template, str):
            raise self._metadata.invalid(key, "text")
        ids = {name: i for name, kind in _NAMED.items() for i in self._ids(kind)}
        named = {name: text for name, i in ids.items() if (text := tokenizer.id_to_token(i))}
        name = self._metadata.model_name
        for_tools = self._metadata.values.get(f"{key}.tool_use")
        template, for_tools = (text if is_jinja(text) else None for text in (template, for_tools))
        codec = Codec(tokenizer, name, template, named, tool_template=for_tools)
        # Ollama keeps its templates elsewhere, and Mistral's conversions only name theirs.
        has_turns = not codec.specials.keys().isdisjoint((*TURN_ENDS, "[/INST]"))
        is_tuned = re.search(r"instruct|chat|\bit\b", model_name(self._metadata), re.I)
        codec.lost_template = template is None and bool(has_turns or is_tuned)
        return codec

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The converter keeps only one. As in llama.cpp, others are known by their spelling."""
        stated = frozenset(i for kind in ("eos", "eot", "eom") for i in self._ids(kind))
        if not stated:
            return stated
        known = map(self.codec.token_id, self._dialect.ends or ENDS)
        return stated | self.codec.special_ids.intersection(known)

    def _ids(self, kind: str) -> list[int]:
        """One or none."""
        key = f"tokenizer.ggml.{kind}_token_id"
        if self._metadata.values.get(key) in (None, -1, _NO_TOKEN):
            return []
        # Some files have a padding id past the end, which harms nothing.
        high = _NO_TOKEN if kind == "padding" else self._vocab_size - 1
        return [self._metadata.count(key, low=0, high=high)]

    def _json(self) -> str:
        metadata = self._metadata.holding(self._header.all_metadata())
        stated = [i for kind in ("bos", "eos", "eot", "eom") for i in self._ids(kind)]
        return tokenizer_json(metadata, self._dialect, stated)
