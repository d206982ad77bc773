"""Text to token ids and back."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from tokenizers import Tokenizer

from forerun.errors import ForerunError, RequestError
from forerun.text import tokenizer_files
from forerun.text.messages import check_unicode

if TYPE_CHECKING:
    from forerun.text.template import ChatTemplate

# Byte-level vocabularies spell a visible Latin-1 byte as itself and the others from U+0100 up.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = MappingProxyType(
    {chr(byte): byte for byte in _VISIBLE}
    | {chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
)
_HIGH_BYTE_TOKEN = re.compile(r"<0x([89A-F][0-9A-F])>")
_LONG_TEXT = 8192  # characters; shorter texts encode within milliseconds


class Codec:
    """A tokenizer with its chat template. Safe to use from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, name: str, template: str | None, named: Mapping[str, str]
    ) -> None:
        """Takes over `tokenizer`. `named` holds the text of `bos_token` and the like."""
        # Training settings saved in tokenizer.json would cut or pad prompts silently.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        self.tokenizer = tokenizer
        self.name = name
        self.has_template = template is not None
        self.eos_id = self.token_id(named["eos_token"]) if "eos_token" in named else None
        self._template_source = template
        self._named = dict(named)
        added = tokenizer.get_added_tokens_decoder()
        self._added: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids = frozenset[int](i for i, token in added.items() if token.special)
        decoder = tokenizer.decoder.__getstate__() if tokenizer.decoder else b""
        self._byte_level = b'"ByteLevel"' in decoder
        self._byte_fallback = b'"ByteFallback"' in decoder

    @classmethod
    def from_folder(cls, folder: Path, name: str) -> Self:
        tokenizer, config = tokenizer_files.read_tokenizer(Path(folder), name)
        return cls(
            tokenizer,
            name,
            tokenizer_files.default_template(config.get("chat_template"), name),
            tokenizer_files.named_tokens(config),
        )

    @classmethod
    def from_transformers(cls, tokenizer: Any, name: str) -> Self:
        """Copies what it needs, so the caller's tokenizer stays as it is."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if not isinstance(backend, Tokenizer):
            raise ForerunError(
                f"The tokenizer of {name} is a {type(tokenizer).__name__}, not a fast transformers "
                "tokenizer. Pass one from AutoTokenizer.from_pretrained that has a tokenizer.json."
            )
        return cls(
            Tokenizer.from_str(backend.to_str()),
            name,
            tokenizer_files.default_template(tokenizer.chat_template, name),
            tokenizer_files.named_tokens(tokenizer.special_tokens_map),
        )

    @cached_property
    def size(self) -> int:
        """The highest id, plus one. A model's embeddings may be padded beyond it."""
        return int(max(self.tokenizer.get_vocab().values(), default=-1)) + 1

    def token_id(self, text: str) -> int | None:
        token_id: int | None = self.tokenizer.token_to_id(text)
        return token_id

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """`add_special` adds what the tokenizer puts round a whole text, such as BOS."""
        if not isinstance(text, str):
            raise RequestError(f"Expected text, not {type(text).__name__}.", "prompt")
        check_unicode(text, "prompt")
        try:
            if len(text) < _LONG_TEXT:
                encoding = self.tokenizer.encode(text, add_special_tokens=add_special)
            else:  # only the batch call lets other threads run, but it starts a thread pool
                [encoding] = self.tokenizer.encode_batch_fast(
                    [text], add_special_tokens=add_special
                )
        except Exception as error:  # the library raises nothing narrower
            raise RequestError(
                f"The tokenizer of {self.name} cannot encode this text ({str(error)[:200]!r}). "
                "Change the text.",
                "prompt",
            ) from error
        return list(encoding.ids)

    def encode_chat(self, messages: object, template_args: Mapping[str, Any] | None) -> list[int]:
        # The template writes BOS itself if the model wants one.
        return self.encode(self._template.render(messages, template_args), add_special=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text without special tokens, exactly as `TextStream` gives it piece by piece."""
        pieces, previous = [], None
        for token_id in ids:
            if self.is_text(token_id):
                pieces.append(self.piece(token_id, previous))
                previous = token_id
        return b"".join(pieces).decode(errors="replace")

    def is_text(self, token_id: int) -> bool:
        """False for special tokens and for the padding past the tokenizer's end."""
        return token_id not in self.special_ids and self._spelling(token_id) is not None

    def piece(self, token_id: int, previous: int | None) -> bytes:
        """The bytes that a token adds after `previous`, or at the start of a text."""
        spelling = self._spelling(token_id)
        if spelling is None:
            return b""
        if token_id in self.special_ids:
            return self._added[token_id].encode()
        if self._byte_level:
            if token_id in self._added or not all(char in _BYTE_OF for char in spelling):
                return spelling.encode()
            return bytes(_BYTE_OF[char] for char in spelling)
        if self._byte_fallback and (match := _HIGH_BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        # Other decoders add or strip a space according to the token before, and look no further.
        before = [] if previous is None else [previous]
        text: str = self.tokenizer.decode([*before, token_id])
        return text[len(self.tokenizer.decode(before)) :].encode()

    def token_bytes(self, token_id: int) -> bytes:
        """A token as it reads inside a text, so with its leading space."""
        return self.piece(token_id, previous=token_id)

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def check_draft(self, other: "Codec") -> None:
        """Refuse a draft whose ids mean other things. Added and special tokens may differ."""
        added = self._added.keys() | other._added.keys()
        ours, theirs = (
            {i: text for text, i in codec.tokenizer.get_vocab(False).items() if i not in added}
            for codec in (self, other)
        )
        if ours != theirs:
            i = min(i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i))
            found = [repr(vocab[i]) if i in vocab else "missing" for vocab in (theirs, ours)]
            raise ForerunError(
                f"{other.name} cannot draft for {self.name}: their tokenizers differ (token {i} is "
                f"{found[0]} in one and {found[1]} in the other). Use a smaller model of the same "
                "family, or --draft lookup."
            )

    @cached_property
    def _template(self) -> "ChatTemplate":
        # Compiled on first use: raw prompts and drafts need neither Jinja nor a valid template.
        if self._template_source is None:
            raise RequestError(
                f"{self.name} has no chat template, so it cannot take messages. Send plain text, "
                "or use an instruct model.",
                "messages",
            )
        from forerun.text.template import ChatTemplate

        return ChatTemplate(self._template_source, self._named, self.name)

    def _spelling(self, token_id: int) -> str | None:
        return self.tokenizer.id_to_token(token_id) if 0 <= token_id < 1 << 32 else None
