import pytest

from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.siblings import sibling
from forerun.tokenizer.codec import Codec

SMOL = {"<repo_name>": 3}
QWEN = {"<|im_start|>": 151_644}
LLAMA = {"<|begin_of_text|>": 128_000}
R1_QWEN = {"<｜User｜>": 151_644}
QWEN_3_5, GEMMA, LFM = {"<|im_start|>": 248_045}, {"<|turn>": 105}, {"<|im_start|>": 6}
SNAPSHOT = "/hub/models--{}/snapshots/" + "a" * 40


def config(model_type, hidden, inner, layers, vocab, **rest):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        **rest,
    }


def nested(model_type, *sizes):
    return {"model_type": model_type, "text_config": config(f"{model_type}_text", *sizes)}


QWEN_7B = config("qwen2", 3584, 18_944, 28, 152_064)


@pytest.mark.parametrize(
    ("target", "tokens", "name", "expected"),
    [
        (
            config("llama", 2048, 8192, 24, 49_152),
            SMOL,
            "tuned",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
        (
            config("llama", 960, 2560, 32, 49_152, eos_token_id=0),
            SMOL,
            "x",
            "HuggingFaceTB/SmolLM2-135M",
        ),
        (config("llama", 3072, 8192, 28, 128_256), LLAMA, "x", "meta-llama/Llama-3.2-1B-Instruct"),
        (config("llama", 2048, 8192, 16, 128_256), LLAMA, "1B", None),
        (config("llama", 4096, 11_008, 32, 32_000), {"<s>": 1}, "Llama-2", None),
        (QWEN_7B, QWEN, "/home/coder/tuned", "Qwen/Qwen2.5-0.5B-Instruct"),
        (QWEN_7B | {"eos_token_id": 151_643}, QWEN, "x", "Qwen/Qwen2.5-0.5B"),
        (QWEN_7B, QWEN, "Qwen/Qwen2.5-Coder-7B-Instruct", "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        (
            QWEN_7B | {"_name_or_path": "Qwen2.5-Coder"},
            QWEN,
            "x",
            "Qwen/Qwen2.5-Coder-0.5B-Instruct",
        ),
        *(
            (QWEN_7B | {"eos_token_id": 151_643}, QWEN, SNAPSHOT.format(name), f"Qwen/{draft}")
            for name, draft in [
                ("Qwen--Qwen2.5-Coder-7B-Instruct", "Qwen2.5-Coder-0.5B-Instruct"),
                ("Qwen--Qwen2.5-Coder-7B", "Qwen2.5-Coder-0.5B"),
                ("coder--tuned-instruct", "Qwen2.5-0.5B-Instruct"),
            ]
        ),
        (
            QWEN_7B | {"eos_token_id": 151_643},
            R1_QWEN,
            "x",
            "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
        ),
        (config("qwen2", 1536, 8960, 28, 151_936), R1_QWEN, "1.5B", None),
        (
            config("llama", 4096, 14_336, 32, 128_256, eos_token_id=128_001),
            {"<｜begin▁of▁sentence｜>": 128_000},
            "x",
            "meta-llama/Llama-3.2-1B-Instruct",
        ),
        (QWEN_7B, {"<|im_start|>": 5}, "new-vocabulary", None),
        (config("qwen2", 896, 4864, 24, 151_936), QWEN, "0.5B", None),
        (config("qwen3", 2048, 6144, 28, 151_936), QWEN, "1.7B", "Qwen/Qwen3-0.6B"),
        (config("qwen3", 1024, 3072, 28, 151_936), QWEN, "0.6B", None),
        ({"model_type": "qwen3", "hidden_size": "wide"}, QWEN, "x", None),
        ({"model_type": "qwen3_moe", "num_hidden_layers": 48}, QWEN, "30B-A3B", "Qwen/Qwen3-0.6B"),
        (nested("qwen3_5", 2560, 9216, 32, 248_320), QWEN_3_5, "4B", "Qwen/Qwen3.5-0.8B"),
        (nested("qwen3_5", 1024, 3584, 24, 248_320), QWEN_3_5, "0.8B", None),
        ({"model_type": "qwen3_5_moe_text"}, QWEN_3_5, "35B-A3B", "Qwen/Qwen3.5-0.8B"),
        (nested("gemma4", 5376, 21_504, 60, 262_144), GEMMA, "31B", "google/gemma-4-E2B-it"),
        (nested("gemma4", 2560, 10_240, 42, 262_144), GEMMA, "E4B", None),
        (config("lfm2", 2048, 12_288, 16, 65_536), LFM, "1.2B", "LiquidAI/LFM2-350M"),
        (config("lfm2", 1024, 6656, 16, 65_536), LFM, "350M", None),
        ({}, {}, "x", None),
    ],
)
def test_sibling(target, tokens, name, expected):
    assert sibling(target, tokens.get, name) == expected


def test_the_real_tokenizer_marks_its_family(small_model):
    checkpoint = open_checkpoint(small_model)
    token_id = Codec.from_folder(checkpoint.folder, small_model).token_id
    assert sibling(checkpoint.config, token_id, small_model) is None
    assert sibling(checkpoint.config | {"hidden_size": 2048}, token_id, "wider") == small_model


def test_the_current_folder_goes_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "Coder-7B").mkdir()
    monkeypatch.chdir(tmp_path / "Coder-7B")
    assert sibling(QWEN_7B, QWEN.get, ".") == "Qwen/Qwen2.5-Coder-0.5B-Instruct"
