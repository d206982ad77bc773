"""Wrote the folder 0.1.0/, with commit 7765f4e installed. Those files must never be made again.

    python -m tests.compatibility.make_files FOLDER

It reaches into that release only to interrupt a run at a known step.
"""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file

from forerun.cli.main import run
from forerun.training import loop, pipeline
from tests.tiny import edit_json, make_checkpoint, write_json

SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SHARED = "--model target --prompts prompts.txt --data replies --max-tokens 12 --epochs 20"
COMMANDS = {
    "draft": f"train distill {SHARED} --draft ./start --learning-rate 0.005",
    "heads": f"train medusa {SHARED} --heads 2 --learning-rate 0.02",
}
STOP_AFTER = 10


def train(name, out):
    with redirect_stdout(StringIO()) as stdout:
        status = run([*COMMANDS[name].split(), "--out", out, "--device", "cpu", "--json"])
    return status, stdout.getvalue()


def fit_saving_every_step(module, replies, batches, progress, plan, **options):
    return loop.fit(module, replies, batches, progress, replace(plan, save_every_s=0), **options)


def save_then_stop(path, parameters, optimizer, progress, save=loop._save):
    save(path, parameters, optimizer, progress)
    if progress.step == STOP_AFTER:
        raise KeyboardInterrupt


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    make_checkpoint("target", generation_config={"eos_token_id": 258}, **SHAPE)
    make_checkpoint("start", noise=0.3, dtype="bf16", num_hidden_layers=1, **SHAPE)
    Path("prompts.txt").write_text("".join(f"{number} cats\n" for number in range(12)))
    runs = {}
    for name, command in COMMANDS.items():
        report = json.loads(train(name, name)[1])
        runs[name] = {"command": command, "stopped_after": STOP_AFTER, "report": report}
        with (
            patch.object(pipeline, "fit", fit_saving_every_step),
            patch.object(loop, "_save", save_then_stop),
        ):
            assert train(name, f"unfinished-{name}")[0] == 130
    write_json("runs.json", runs)
    # The only edit: as if the target had been somewhere else, which it will be.
    edit_json("heads/config.json", base_model_name_or_path="/models/target")
    for path in Path("replies").glob("*/*"):
        best, second = np.log(load_file(path)["top_probs"][:, :2]).T
        assert min(best - second) > 1e-3, "a later release may round this near tie the other way"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
