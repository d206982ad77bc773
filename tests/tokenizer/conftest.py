import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forerun.tokenizer.codec import Codec
from tests.tiny import byte_tokenizer


@pytest.fixture
def llama_tokenizer():
    """Laid out as Llama 2's tokenizer.json: ▁ for a space, byte fallback, and BOS added."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyzの", "▁o", "▁ok", "▁▁"]
    merges = [("▁", "o"), ("▁o", "k"), ("▁", "▁")]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


@pytest.fixture(params=["bytes", "llama", "metaspace", "smollm2"])
def any_codec(request, llama_tokenizer):
    if request.param == "smollm2":
        return request.getfixturevalue("small_codec")
    if request.param == "metaspace":
        llama_tokenizer.normalizer = None
        llama_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        llama_tokenizer.decoder = decoders.Sequence(
            [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback(), decoders.Fuse()]
        )
    tokenizer = byte_tokenizer() if request.param == "bytes" else llama_tokenizer
    return Codec(tokenizer, request.param, None, {})
