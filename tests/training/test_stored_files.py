import json
import shutil

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import save_file

from forerun.checkpoint import interface
from forerun.checkpoint.source import open_checkpoint
from forerun.errors import ForerunError
from forerun.training import storage
from forerun.training.destination import MANIFEST, OutputFolder, Run
from forerun.training.replies import Replies, prompt_key, split

REPLY = {
    "prompt": np.int32([1, 2, 3]),
    "reply": np.int32([4, 5]),
    "top_ids": np.int32([[4, 0], [5, 1]]),
    "top_probs": np.float32([[0.5, 0.25], [0.75, 0.125]]),
    "hidden": np.float16([[1, -1]]),
}
KEY = "a615eeaee21de5179de080de8c3052c8"  # the SHA-256 of "[1,2,3]", as documented


def write_reply(folder, version):
    header = {"forerun": json.dumps({"format_version": version})}
    save_file(REPLY, folder / f"{KEY}.safetensors", header)


def test_a_reply_in_format_1_opens(tmp_path):
    write_reply(tmp_path, 1)
    example = Replies(tmp_path).read(prompt_key([1, 2, 3]))
    np.testing.assert_equal(vars(example), REPLY | {"notes": {}})
    assert Replies(tmp_path).lengths(KEY) == (3, 2)


def test_newer_formats_are_refused(tmp_path):
    write_reply(tmp_path, 2)
    with pytest.raises(ForerunError, match=r"format 2.*upgrade Forerun"):
        Replies(tmp_path).read(KEY)
    (tmp_path / MANIFEST).write_text('{"format_version": 1, "files": [], "run": null}')
    folder = OutputFolder(tmp_path)
    folder.checkpoint.parent.mkdir()
    shutil.copy(tmp_path / f"{KEY}.safetensors", folder.checkpoint)
    with pytest.raises(ForerunError, match=r"checkpoint.safetensors has format 2"):
        folder.earlier_run({}, None)
    (tmp_path / MANIFEST).write_text('{"format_version": 3}')
    with pytest.raises(ForerunError, match="format 3"):
        OutputFolder(tmp_path)


def test_a_truncated_reply_is_named(tmp_path):
    write_reply(tmp_path, 1)
    path = tmp_path / f"{KEY}.safetensors"
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ForerunError, match=f"{KEY}.safetensors is damaged"):
        Replies(tmp_path).read(KEY)


def test_prompts_keep_their_side_when_more_are_added():
    keys = [prompt_key([token]) for token in range(2000)]
    training, held_out = split(keys, 0.1)
    assert sorted(training + held_out) == sorted(keys)
    assert 170 < len(held_out) < 230
    assert set(split(keys[:500], 0.1)[1]) == set(held_out) & set(keys[:500])
    assert [len(side) for side in split(keys[:10], 0.001)] == [6, 4]


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (SafetensorError, ForerunError)]
)
def test_a_failed_write_leaves_the_old_file(tmp_path, failure, raised):
    def save_half(tensors, partial, metadata):
        partial.write_text("ne")
        raise failure

    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(raised):
        storage.save_tensors(save_half, {}, path, {})
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_a_new_result_replaces_only_the_files_of_the_last(tmp_path):
    def publish(*names):
        with (folder := OutputFolder(tmp_path)).claim():
            folder.publish(run, lambda staged: [(staged / name).write_text("") for name in names])

    run = Run({"method": "any"}, [KEY], None, done=1.0)
    publish("config.json", "first")
    (tmp_path / "notes.txt").write_text("mine")
    publish("config.json", "second")
    with pytest.raises(FileNotFoundError):
        publish("third", "no/such/folder")
    names = {path.name for path in tmp_path.glob("[!.]*")}
    assert names == {"config.json", "second", "notes.txt", MANIFEST}
    assert OutputFolder(tmp_path).earlier_run(run.recipe, None) == run


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        OutputFolder(tmp_path).claim(),
        pytest.raises(ForerunError, match="another run"),
        OutputFolder(tmp_path).claim(),
    ):
        pass


def fingerprint(path):
    return interface.fingerprint(open_checkpoint(path))


def test_the_fingerprint_follows_the_weights_not_the_path(tmp_path, tiny_target, tiny_draft):
    moved = shutil.copytree(tiny_target, tmp_path / "moved")
    assert fingerprint(moved) == fingerprint(tiny_target)
    assert fingerprint(moved) != fingerprint(tiny_draft)
