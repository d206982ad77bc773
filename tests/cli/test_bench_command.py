import json
from functools import partial

import pytest

from forerun import _kernels
from forerun.analysis.bench import passes as bench_passes
from forerun.analysis.bench.prompts import BUILT_IN
from tests.cli.terminal import call, refusal


@pytest.fixture(autouse=True)
def small_bandwidth_probe(monkeypatch):
    monkeypatch.setattr(bench_passes, "memory_bandwidth", partial(_kernels.memory_bandwidth, 2**24))


@pytest.fixture
def flags(tiny_target, tiny_draft):
    return ["bench", "--model", tiny_target, "--draft", tiny_draft, "--threads", 1]


@pytest.fixture
def prompts(tmp_path):
    records = [
        {"category": "[b]qa", "turns": ["One?", "unused"]},
        {"task": "code", "prompt": "Two"},
        {"task": "code", "messages": [{"role": "user", "content": "Three"}]},
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    return ["--prompts", path, "--max-tokens", 24, "--gamma", 3]


def report(capsys, *args):
    result = call(capsys, *args, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_json_has_every_contestant(capsys, flags, prompts):
    got = report(capsys, *flags, *prompts, "--no-pass-costs", "--compare-gamma", 1)
    main, short = got["speculative"], got["fixed_gammas"]["1"]
    assert {task: f["same_text"] for task, f in main["tasks"].items()} == {"[b]qa": 1, "code": 2}
    assert short["overall"]["same_text"] == 3
    assert 1 < short["overall"]["tokens_per_pass"] < main["overall"]["tokens_per_pass"]
    assert [len(each["acceptance_by_position"]) for each in (main, short)] == [3, 1]
    assert got["pass_costs"] is None


def test_tables_fit_a_terminal_and_the_plot_is_drawn(capsys, flags, prompts, tmp_path):
    args = ["--compare-gamma", 1, "--plot", tmp_path / "bench.svg"]
    screen = call(capsys, *flags, *prompts, *args).out
    assert max(map(len, screen.splitlines())) <= 80
    rows = {line.split()[0]: line.split() for line in screen.splitlines() if line.strip()}
    assert [rows[task][-1] for task in ("[b]qa", "code", "overall")] == ["1/1", "2/2", "3/3"]
    assert len(rows["overall"]) == 10 and len(rows["16"]) == 7
    assert (rows["γ"][:3], rows["γ"][-1]) == (["γ", "=", "1"], "3/3")
    assert "α = " in screen and "measured memory bandwidth" in screen
    assert "<svg" in (tmp_path / "bench.svg").read_text(encoding="utf-8")


def test_built_in_prompts_that_do_not_fit_are_named_and_left_out(capsys, flags):
    result = call(capsys, *flags, "--no-pass-costs", "--max-tokens", 1, "--json")
    got = json.loads(result.out)["speculative"]
    too_long = [n for n, item in enumerate(BUILT_IN, 1) if len(item.prompt.encode()) + 19 >= 512]
    assert too_long and f"context of 512 tokens, {len(too_long)} in all: {too_long}" in result.err
    assert got["overall"]["prompts"] == len(BUILT_IN) - len(too_long)
    assert got["overall"]["speedup"] is None and got["formula"] is None


def test_unseeded_sampling_has_no_same_text(capsys, flags, prompts):
    args = [*flags, *prompts, "--no-pass-costs", "--temperature", 1]
    result = call(capsys, *args)
    overall = next(line for line in result.out.splitlines() if line.startswith("overall"))
    assert overall.split()[-1] == "-" and "differs" not in result.err
    assert report(capsys, *args, "--seed", 0)["speculative"]["overall"]["same_text"] == 3


def test_pass_costs_alone(capsys, flags):
    got = report(capsys, *flags, "--only-pass-costs")
    assert (got["speculative"], got["max_tokens"]) == (None, 128)
    assert [cost["rows"] for cost in got["pass_costs"]["passes"]] == list(range(1, 17))


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--compare-gamma", 0], "compare_gamma"),
        (["--compare-gamma", 65], "64"),
        (["--only-pass-costs", "--no-pass-costs"], "--only-pass-costs"),
        (["--prompts", "missing.jsonl"], "missing.jsonl"),
        (["--plot", "bench.gif"], "bench.gif"),
        (["--context", 8], "no prompt fits"),
        (["--logit-bias", "999=1"], "error: logit_bias"),
    ],
)
def test_a_mistake_ends_in_one_line(capsys, flags, args, named):
    assert named in refusal(call(capsys, *flags, *args))
