import os
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from forerun.cli.main import run
from forerun.training import storage
from tests.cli.terminal import call, refusal


def command(target, folder, out):
    words = [
        *("train", "medusa", "--model", target, "--prompts", folder / "prompts"),
        *("--out", folder / out, "--data", folder / "data", "--device", "cpu"),
        *("--max-tokens", 6, "--epochs", 1, "--threads", 1),
    ]
    return list(map(str, words))


@pytest.fixture(scope="module")
def first_run(tiny_target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_run")
    (folder / "prompts").write_text("\n".join(map(str, range(12))))
    assert run(command(tiny_target, folder, "first")) == 0
    return folder


@pytest.fixture
def train(capsys, tiny_target, tmp_path, first_run):
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    return lambda out: call(capsys, *command(tiny_target, tmp_path, out))


@pytest.mark.parametrize("out", ["first", "second"], ids=["the same run", "another run"])
@pytest.mark.slow
def test_damaged_replies_are_made_again_before_training(train, tmp_path, out):
    stored = {path: path.read_bytes() for path in sorted(tmp_path.glob("data/*/*"))}
    paths = list(stored)  # the first are held out, and the last are trained on
    for path, keep in zip([*paths[:3], paths[-1]], [0, 20, -1, -100], strict=True):
        path.write_bytes(stored[path][:keep])
    storage.save_tensors(save_file, {"prompt": load_file(paths[3])["prompt"]}, paths[3], {})
    abandoned, in_use = (paths[0].with_name(f".{name * 32}.partial") for name in "ab")
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    in_use.touch()

    result = train(out)
    assert (result.status, result.err.count("will be made again")) == (0, 5)
    assert {path: path.read_bytes() for path in tmp_path.glob("data/*/*")} == stored | {in_use: b""}


def test_a_later_releases_reply_is_not_taken_for_damaged(train, tmp_path):
    path = min(tmp_path.glob("data/*/*"))
    storage.save_tensors(save_file, load_file(path), path, {"format_version": 2})
    newer = path.read_bytes()
    result = train("second")
    assert "upgrade Forerun" in refusal(result) and "training on" not in result.err
    assert path.read_bytes() == newer
