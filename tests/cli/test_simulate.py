import json
import subprocess
import sys

import pytest

from forerun import theory
from forerun.cli.main import run


def test_measured_beside_predicted(capsys):
    assert run(["simulate", "--samples", "20000", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["vocab_size"], report["draft_scale"], report["gamma"]) == (1000, 0.8, 5)
    rate, tokens = report["acceptance_rate"], report["tokens_per_round"]
    assert rate["measured"] == pytest.approx(rate["predicted"], abs=0.01)
    assert tokens["predicted"] == theory.expected_tokens(rate["predicted"], 5)
    assert tokens["measured"] == pytest.approx(tokens["predicted"], abs=0.1)
    assert report["output"]["fit"]["p_value"] > 0.001


def test_tables_and_plot_repeat_for_a_seed(capsys, tmp_path):
    args = ["simulate", "--vocab-size", "20", "--samples", "600", "--draft-scale", "1"]
    assert run([*args, "--plot", str(tmp_path / "plot.svg")]) == 0
    text = capsys.readouterr().out
    assert "tokens per round 6.0000 6.0000" in " ".join(text.split())
    assert "95% sampling band" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert run(args) == 0
    assert capsys.readouterr().out == text


@pytest.mark.slow
def test_only_plots_need_the_extra():
    script = (
        "import sys; sys.modules.update(matplotlib=None, scipy=None, torch=None)\n"
        "import forerun.cli.verify\n"
        "from forerun.cli.main import run\n"
        "sys.exit(run(['theory']) or run(['simulate', '--samples', '100']))"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
