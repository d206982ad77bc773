"""Small tokenizers that cut one text differently, and a model that knows a text by heart."""

import json
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from forerun.backends.interface import ModelInfo, Output
from forerun.backends.pending import PendingTree
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.spelling import Speller
from tests.tiny import SPECIAL_TOKENS

TEXTS = {
    "english": (
        "The lighthouse keeper didn't expect visitors in 1987, yet 12,400 of them came. "
        '"Unbelievable," she said, and wrote each name into the logbook.\n\nNobody knows why '
        "they came: the nearest harbour is unreachable in winter, and the stairs have 213 steps."
    ),
    "japanese": (
        "駅前の小さな本屋は、毎朝七時に開きます。店主は古い地図を集めるのが好きで、"
        "雨の日には鬱蒼とした森の話をしてくれました。「また来週」と言って、私は電車に乗りました。"
    ),
    "emoji": (
        "Packed 🎒 and ready 🚀🚀! The family 👨‍👩‍👧‍👦 flies to 🇯🇵 today 👍🏽, "
        "with snacks 🍙🍡🍵 for all ❤️ and one sleepy cat 🐈‍⬛ at home 😴."
    ),
    "code": (
        "class Queue:\n    def pop(self):\n        if not self.items:\n"
        "            raise IndexError('empty')\n\n        for i in range(100):\n"
        "\t\t\tyield i  # tabs\n    \n\n\n    def __len__(self):\n        return len(self.items)\n"
    ),
}


@cache
def _trained(kind, size):
    """Learnt from the starts of `TEXTS`, so that the rest is cut into small pieces."""
    corpus = [text[: len(text) * 2 // 3] for text in TEXTS.values()]
    tokenizer, options = Tokenizer(models.BPE()), {}
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*parts, decoders.Strip(" ", left=1)])
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    described = json.loads(tokenizer.to_str())
    if kind == "metaspace":
        vocab = described["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        described["model"]["byte_fallback"] = True
    return json.dumps(described)


def byte_level(size=480, special_tokens=SPECIAL_TOKENS):
    """As GPT-2's, in which a token may end inside a character."""
    return _with_special(_trained("byte-level", size), special_tokens)


def metaspace(size=260, special_tokens=SPECIAL_TOKENS):
    """As Llama 2's: ▁ for a space, and a token for each byte of an unknown character."""
    return _with_special(_trained("metaspace", size), special_tokens)


def without_bytes():
    """Like `metaspace`, but it drops the characters that it does not know."""
    return _with_special(_trained("lossy", 260), ())


def word_pieces():
    """As BERT's, which loses case and white space, and has one token for all that is unknown."""
    pieces = ["[UNK]", *"abcdefghijklmnopqrstuvwxyz.", "the", "##e", "##s", "##ing"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def whole_words():
    """It raises on any word but these, and has no decoder."""
    tokenizer = Tokenizer(models.WordLevel({"the": 0, "a": 1, "e": 2}, unk_token="absent"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def _with_special(described, special_tokens):
    tokenizer = Tokenizer.from_str(described)
    tokenizer.add_special_tokens(list(special_tokens))
    return tokenizer


def make_codec(tokenizer, template=None):
    return Codec(tokenizer, "tiny", template, {})


class Reciter:
    """A model that is sure of the next token of one text, in its tokenizer's own cut.

    After any other tokens it has no idea, unless it is `forgiving` and they spell the same text.
    With `recent`, it looks at only so many.
    """

    def __init__(self, codec, text, *, context=4096, trees=True, recent=None, forgiving=False):
        ids = codec.opened(codec.encode(text))
        self._key = lambda tokens: tuple(tokens[-recent:] if recent else tokens)
        self._next = {self._key(ids[:place]): ids[place] for place in range(1, len(ids))}
        self._codec = codec
        self._text = self._bytes(ids) if forgiving else b""
        self.passes = []  # the number of tokens in each
        self.longest = 0  # of the texts that it has read
        self.info = ModelInfo(
            name="reciter",
            backend="native",
            dtype="f32",
            device="cpu",
            runs_on="nothing",
            vocab_size=codec.tokenizer.get_vocab_size(),
            hidden_size=1,
            num_layers=1,
            context=context,
            max_context=context,
            weight_bytes=1,
            cache_bytes_per_token=1,
            attention_products=0,
            trees=trees,
        )

    def new_cache(self):
        return _TokenCache([])

    def forward(self, segments, *, taps=None):
        rows = []
        for segment in segments:
            cache = segment.cache
            cache.tree.positions(segment, self.info)
            first = len(cache.texts)
            for token, parent in zip(segment.tokens, segment.parents, strict=True):
                cache.texts.append([*(cache.texts[parent] if parent >= 0 else cache.tokens), token])
            cache.tree.parents = [*cache.tree.parents, *segment.parents]
            self.longest = max(self.longest, *map(len, cache.texts))
            rows += [cache.texts[first + row] for row in segment.logit_rows]
        self.passes.append(sum(len(segment.tokens) for segment in segments))
        logits = np.zeros((len(rows), self.info.vocab_size), np.float32)
        for row, tokens in zip(logits, rows, strict=True):
            if (token := self._after(tokens)) is not None:
                row[token] = 30
        return Output(logits)

    def _after(self, tokens):
        if (key := self._key(tokens)) in self._next or not self._text:
            return self._next.get(key)
        if not self._text.startswith(read := self._bytes(tokens)):
            return None
        rest = Speller(self._codec, self._codec.is_text).spell(self._text[len(read) :])
        return rest[0] if rest else None

    def _bytes(self, tokens):
        return b"".join(map(self._codec.token_bytes, tokens))


class _TokenCache:
    def __init__(self, tokens):
        self._settle(tokens)

    def __len__(self):
        return len(self.tokens)

    def commit(self, path):
        self.tree.check_path(path)
        self._settle(self.texts[path[-1]] if path else self.tokens)

    def reachable(self, length):
        return min(length, len(self))

    def mark(self, lengths):
        pass

    def truncate(self, length):
        self.tree.check_length(length)
        self._settle(self.tokens[:length])

    def fork(self, length):
        self.tree.check_length(length)
        return _TokenCache(self.tokens[:length])

    def _settle(self, tokens):
        self.tokens, self.tree = tokens, PendingTree(len(tokens))
        self.texts = []  # for each pending token, all that lead to it
