"""Fill in the middle: the prompt that asks a code model for the text between two others."""

from forerun.errors import RequestError
from forerun.tokenizer.codec import Codec

# The tokens before the prefix, before the suffix and before the middle.
_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_SUFFIX_FIRST = ("[SUFFIX]", "[PREFIX]")  # Codestral
# A model that has filled the gap goes on to another file, or ends with a token of its own.
_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<file_sep>", "<fim_pad>", "▁<EOT>"),
)


def infill(codec: Codec, prefix: str, suffix: str) -> tuple[str, frozenset[int]]:
    """The prompt, and the tokens that end a reply to it."""
    for tokens in (*_TOKENS, _SUFFIX_FIRST):
        if all(codec.token_id(token) is not None for token in tokens):
            texts = (suffix, prefix) if tokens is _SUFFIX_FIRST else (prefix, suffix, "")
            ends = (codec.token_id(token) for token in (*_ENDS, *tokens))
            text = "".join(token + after for token, after in zip(tokens, texts, strict=True))
            return text, frozenset(i for i in ends if i is not None)
    raise RequestError(
        f"{codec.name} has no fill-in-the-middle tokens, so it cannot take a suffix. Use a code "
        "model that has them, such as Qwen2.5-Coder.",
        "suffix",
    )
