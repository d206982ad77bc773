import json
import re

import pytest
from safetensors.numpy import load_file

from forerun.cli.main import run
from tests.tiny import edit_json, make_checkpoint


def report(capsys, *args):
    assert run(["theory", "--json", *map(str, args)]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_default_tables_and_plot(capsys, tmp_path):
    assert run(["theory", "--plot", str(tmp_path / "plot.svg")]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "0.7 2.53, 1.95x 2.94, 1.96x 3.20, 1.78x 3.30, 1.50x 1.98x at γ = 4" in rows
    assert "γ = 12" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_given_values(capsys):
    (rate,) = report(capsys, "--alpha", 0.8, "--gamma", 5, "--cost-ratio", 0)["rates"]
    assert round(rate["drafts"][0]["speedup"], 2) == 3.69
    assert rate["best"]["gamma"] == 64


def test_the_memory_estimate(capsys):
    assert run(["theory", "--parameters", "70B", "--bandwidth", "2e12", "--flops", "312T"]) == 0
    text = capsys.readouterr().out
    for row in ("time per token +70 ms", "tokens/s +14.3", "arithmetic used +0.64%", "156 rows"):
        assert re.search(row, text)


def test_sizes_come_from_a_model_unless_given(capsys, tiny_target):
    weights = load_file(tiny_target / "model.safetensors").values()
    memory = report(capsys, "--model", tiny_target, "--context", 10)["memory"]
    assert memory["weight_bytes"] == sum(tensor.nbytes for tensor in weights)
    assert memory["cache_bytes"] == 2 * 2 * 32 * 2 * 10
    halved = report(capsys, "--model", tiny_target, "--bytes-per-weight", 2)["memory"]
    assert halved["weight_bytes"] == memory["weight_bytes"] / 2


def test_an_unknown_architecture_is_not_guessed_at(capsys, tmp_path):
    edit_json(make_checkpoint(tmp_path) / "config.json", model_type="mixtral")
    assert run(["theory", "--model", str(tmp_path)]) == 1
    assert "give --parameters" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--alpha 70", "alpha must be a number from 0 to 1"),
        ("--gamma -1", "gamma must be a whole number"),
        ("--cost-ratio nan", "cost_ratio must be"),
        ("--bandwidth 3T", "add --model or --parameters"),
        ("--parameters lots", "not a number such as"),
        ("--parameters 7B --flops 0", "flops must be a number from 0.001"),
        ("--parameters 7B --context 100", "--layers and --kv-width"),
        ("--plot plot.jpg", ".png or .svg"),
    ],
)
def test_mistakes_end_in_one_line(capsys, args, message):
    assert run(["theory", *args.split()]) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
