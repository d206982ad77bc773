import shlex

import pytest
import torch

import forerun
from forerun.checkpoint.source import open_checkpoint
from tests.tiny import CHATML, make_checkpoint, write_json

INDEX = "model.safetensors.index.json"
SHARD = "model-00001-of-00002.safetensors"


def warnings_with(files, folder, caplog):
    make_checkpoint(folder)
    for name, value in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_json(folder / name, value)
    checkpoint = open_checkpoint(folder)
    checkpoint.weights()
    checkpoint.weights()  # as a quantised draft does
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({INDEX: {}, SHARD: ""}, f"both model.safetensors and the shards of {INDEX}"),
        ({INDEX: {}, "part.safetensors": ""}, INDEX),
        ({SHARD: ""}, "both model.safetensors and shards"),
        ({"adapter_config.json": {}, "adapter_model.bin": ""}, "adapter_model.bin"),
        ({"adapter_model.safetensors": ""}, "adapter_model.safetensors"),
        ({"chat_template.json": {"chat_template": "other"}}, "chat_template.json"),
        ({"chat_template.json": []}, "chat_template.json"),
        ({"additional_chat_templates/tool_use.jinja": ""}, "additional_chat_templates/"),
        ({"added_tokens.json": {"<|im_end|>": 258, "<雨>": 259}}, "lacks its '<雨>'"),
        ({"custom_generate/generate.py": ""}, "custom_generate/"),
    ],
)
def test_a_file_that_would_change_the_answer_is_named_once(tmp_path, caplog, files, named):
    (warning,) = warnings_with(files, tmp_path, caplog)
    assert named in warning


def test_files_that_say_the_same_again_pass_in_silence(tmp_path, caplog):
    files = {
        "consolidated.safetensors": "",
        "pytorch_model.bin": "",
        "tokenizer.model": "",
        "chat_template.json": {"chat_template": CHATML},
        "added_tokens.json": {"<|im_end|>": 258},
    }
    assert warnings_with(files, tmp_path / "copies", caplog) == []
    index = {"weight_map": {"lm_head.weight": "model.safetensors"}}
    assert warnings_with({INDEX: index}, tmp_path / "indexed", caplog) == []


def test_following_the_advice_converts_pickled_heads(tiny_target, tmp_path, monkeypatch):
    write_json(tmp_path / "config.json", {"medusa_num_heads": 1})
    heads = {"0.0.linear.weight": torch.zeros(64, 64), "0.0.linear.bias": torch.zeros(64)}
    torch.save(heads, tmp_path / "medusa_lm_head.pt")
    with pytest.raises(forerun.ForerunError, match="convert it") as caught:
        forerun.load(tiny_target, draft=tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(*shlex.split(str(caught.value).partition("python -c")[2]))
    with forerun.load(tiny_target, draft=tmp_path, gamma=2, threads=1) as engine:
        assert engine.generate("Hi", max_tokens=8).stats.drafted > 0
