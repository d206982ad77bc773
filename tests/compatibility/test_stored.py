"""The files that 0.1.0 wrote load, and its unfinished runs resume."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import forerun

every_drafter = pytest.mark.parametrize("name", ["draft", "heads"])


def contents(*folders):
    paths = [path for folder in folders for path in Path(folder).rglob("*.safetensors")]
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}


def train_again(command, name, out):
    released = json.loads(Path("runs.json").read_text())[name]
    printed = command(f"{released['command']} --out {out} --device cpu --threads 1 --json")
    report = json.loads(printed.out)
    assert report.keys() >= released["report"].keys()
    for key in "training_prompts", "held_out_prompts", "held_out_tokens", "steps":
        assert report[key] == released["report"][key]
    return released, printed.err


@every_drafter
def test_a_drafter_still_guesses_the_stored_replies(name):
    replies = [load_file(path) for path in contents("replies")]
    with forerun.load("target", draft=f"./{name}", gamma=2, threads=1) as engine:
        results = [engine.generate(reply["prompt"].tolist(), max_tokens=12) for reply in replies]
    assert [result.token_ids for result in results] == [r["reply"].tolist() for r in replies]
    # In 0.1.0 it was 63 for the draft, 38 for the heads, and 11 for the draft before training.
    assert sum(result.stats.accepted for result in results) > 28


@every_drafter
def test_a_finished_run_and_its_replies_are_not_made_again(command, name):
    before = contents(name, "replies")
    train_again(command, name, name)
    assert contents(name, "replies") == before


@every_drafter
def test_an_unfinished_run_resumes_and_ends_near_the_unbroken_one(command, name):
    from safetensors.torch import load_file as load_bf16

    out, replies = Path(f"unfinished-{name}"), contents("replies")
    stopped = load_bf16(out / "unfinished/checkpoint.safetensors")
    released, notices = train_again(command, name, out)
    assert f"after step {released['stopped_after']}" in notices
    assert contents("replies") == replies

    def weights(folder):
        (path,) = contents(folder)
        return {key: tensor.float() for key, tensor in load_bf16(path).items()}

    # Processors round differently, so compare the miss with the way that was left to go.
    resumed, unbroken = weights(out), weights(name)
    if name == "heads":
        key, start = "0.0.linear.weight", stopped["weight/weight"][0]
    else:
        key = "model.layers.0.mlp.down_proj.weight"
        start = stopped[f"weight/model.{key}"]
    assert (resumed[key] - unbroken[key]).norm() < 0.2 * (start - unbroken[key]).norm()
