"""The files that 0.1.0 wrote load, and its unfinished runs resume. Never change those files."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import forerun
from tests.cli.terminal import call

every_drafter = pytest.mark.parametrize("name", ["draft", "heads"])


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.1.0", tmp_path / "files"))


@pytest.fixture
def command(capsys):
    def command(line, *words):
        result = call(capsys, *line.split(), *words)
        assert result.status == 0, result.err
        return result

    return command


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
    return released, report, printed.err


@pytest.mark.parametrize(
    ("name", "origin", "least"), [("draft", "model", 50), ("heads", "medusa", 30)]
)
def test_a_drafter_still_guesses_the_stored_replies(command, name, origin, least):
    replies = [load_file(path) for path in contents("replies")]
    with forerun.load("target", draft=f"./{name}", gamma=2, threads=1) as engine:
        results = [engine.generate(reply["prompt"].tolist(), max_tokens=12) for reply in replies]
    assert [result.token_ids for result in results] == [r["reply"].tolist() for r in replies]

    # Lookup would get as many guesses accepted, so count only the stored drafter's own. In 0.1.0
    # the draft had 63 and the heads 38. Untrained, either has about 11.
    line = f"generate --model target --draft ./{name} --gamma 2 --max-tokens 12 --show-drafts"
    prompts = Path("prompts.txt").read_text().splitlines()
    legends = "".join(command(line, prompt).err for prompt in prompts)
    assert sum(map(int, re.findall(rf"[:,] {origin} (\d+)", legends))) >= least


@every_drafter
@pytest.mark.slow
def test_a_finished_run_is_not_made_again_and_measures_as_it_did(command, name):
    before = contents(name, "replies")
    released, report, _ = train_again(command, name, name)
    assert contents(name, "replies") == before
    for measure in "acceptance", "tokens_per_pass":
        assert report[measure]["after"] == pytest.approx(released["report"][measure]["after"], 0.03)


@every_drafter
@pytest.mark.slow
def test_an_unfinished_run_resumes_and_ends_near_the_unbroken_one(command, name):
    from safetensors.torch import load_file as load_bf16

    out, replies = Path(f"unfinished-{name}"), contents("replies")
    stopped = load_bf16(out / "unfinished/checkpoint.safetensors")
    released, _, notices = train_again(command, name, out)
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
