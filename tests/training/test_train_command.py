import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import weakref
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import forerun
from forerun.backends.interface import NEWEST_FINAL, chain
from forerun.cli.main import run
from forerun.drafters.tapped.medusa import HEADS_FILE
from forerun.loading.start import load_runtime
from forerun.models.spec import FINAL
from forerun.settings import Settings
from forerun.training import optimise, pipeline
from forerun.training.destination import MANIFEST
from forerun.training.replies import Replies, split
from tests.tiny import make_checkpoint

NUM_PROMPTS = 80
MAX_TOKENS = 32
RATES = {"distill": 2e-3, "medusa": 2e-2}
WORDS = [a + b for a in ("red", "old", "big", "wet") for b in ("cat", "hat", "sun", "map", "pen")]


class Workshop:
    """A target, a poor draft and prompts, with the replies shared among a module's runs."""

    def __init__(self, folder, target):
        self.folder, self.target, self.data = folder, target, folder / "replies"
        self.draft = make_checkpoint(folder / "start", noise=0.3, dtype="bf16")
        self.prompts = folder / "prompts.txt"
        lines = [f"{index} {WORDS[index % 20]}" for index in range(NUM_PROMPTS)]
        self.prompts.write_text("\n".join(lines + lines[:5]))

    def command(self, method, out, *flags):
        """Later flags override earlier ones."""
        own = ["--draft", self.draft] if method == "distill" else []
        words = [
            *("train", method, "--model", self.target, "--prompts", self.prompts, "--out", out),
            *("--data", self.data, "--max-tokens", MAX_TOKENS, "--holdout", 0.25, "--threads", 1),
            *("--device", "cpu", "--epochs", 8, "--learning-rate", RATES[method], *own, *flags),
        ]
        return list(map(str, words))

    def train(self, method, out, *flags):
        with redirect_stdout(io.StringIO()) as stdout:
            assert run(self.command(method, out, "--json", *flags)) == 0
        return json.loads(stdout.getvalue())

    def held_out(self, out):
        recorded = json.loads((out / MANIFEST).read_text())["run"]
        replies = Replies(self.data / recorded["recipe"]["target"])
        return [replies.read(key) for key in split(recorded["keys"], 0.25)[1]]


@pytest.fixture(scope="module")
def shop(tmp_path_factory, tiny_target):
    return Workshop(tmp_path_factory.mktemp("training"), tiny_target)


@pytest.fixture(scope="module")
def reports(shop):
    return {method: shop.train(method, shop.folder / method) for method in ("distill", "medusa")}


@pytest.mark.parametrize("method", ["distill", "medusa"])
def test_held_out_acceptance_rises(reports, method):
    report = reports[method]
    assert report["training_prompts"] + report["held_out_prompts"] == NUM_PROMPTS
    assert report["held_out_tokens"] == report["held_out_prompts"] * (MAX_TOKENS - 1)
    assert report["speedup"] == report["tokens_per_pass"]["after"] / report["round_cost"]
    for change in (report["acceptance"], report["tokens_per_pass"]):
        assert 0.02 < change["low"] < change["after"] - change["before"] < change["high"]


@pytest.mark.parametrize("method", ["distill", "medusa"])
def test_a_trained_drafter_leaves_the_text_alone_and_gains_as_reported(shop, reports, method):
    out, model = shop.folder / method, str(shop.target)
    examples = shop.held_out(out)
    prompts = [example.prompt.tolist() for example in examples]
    with (
        forerun.load(model, draft="none", threads=1) as plain,
        forerun.load(model, draft=str(out), draft_dtype="bf16", gamma=5, threads=1) as engine,
    ):
        replies = [engine.generate(prompt, max_tokens=MAX_TOKENS) for prompt in prompts]
        seeded = {"max_tokens": 100, "temperature": 0.4, "seed": 7}
        sampled = engine.generate(prompts[0], **seeded)
        assert sampled.token_ids == plain.generate(prompts[0], **seeded).token_ids
        assert 0 < sampled.stats.accepted < sampled.stats.drafted
    assert [reply.token_ids for reply in replies] == [e.reply.tolist() for e in examples]
    passes = sum(reply.stats.target_passes for reply in replies)
    reported = reports[method]["tokens_per_pass"]["after"]
    # The engine picks the heads' nodes by their record so far, not by their own confidence.
    tolerance = {"distill": 1e-9, "medusa": 0.1}[method]
    assert reports[method]["held_out_tokens"] / passes == pytest.approx(reported, rel=tolerance)


def test_stored_rows_are_those_of_the_target(shop, reports):
    with load_runtime(Settings(model=str(shop.target), draft=("none",), threads=1)) as runtime:
        for example in shop.held_out(shop.folder / "medusa")[:3]:
            ids = [*example.prompt.tolist(), *example.reply[:-1].tolist()]
            rows = range(len(example.prompt) - 1, len(ids))
            segment = chain(runtime.target.new_cache(), ids, rows)
            output = runtime.target.forward([segment], taps=NEWEST_FINAL)
            top = torch.tensor(output.logits).softmax(-1).topk(20)
            np.testing.assert_array_equal(
                example.hidden, output.states[FINAL][:-1].astype(np.float16)
            )
            np.testing.assert_array_equal(example.top_ids, top.indices)
            np.testing.assert_allclose(example.top_probs, top.values, rtol=1e-3)


def test_the_distilled_folder_is_an_ordinary_model(shop, reports):
    out = shop.folder / "distill"
    model, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert model.dtype == torch.bfloat16
    copied = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in out.glob("[!.]*")} == {*copied, "model.safetensors", MANIFEST}
    assert all((out / name).read_bytes() == (shop.draft / name).read_bytes() for name in copied)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["distill", "medusa"])
def test_without_prompts_the_target_invents_them(shop, reports, tmp_path, capsys, method):
    arguments = shop.command(method, tmp_path / "out", "--minutes", 1e-9, "--json")
    del arguments[(place := arguments.index("--prompts")) : place + 2]
    assert run([*arguments, "--data", str(data := shutil.copytree(shop.data, tmp_path / "d"))]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["training_prompts"] + report["held_out_prompts"] == 10  # and none of the others
    assert len(list(data.glob("invented-*/*"))) == 10


def test_trained_heads_refuse_another_target(shop, reports, tmp_path):
    other = make_checkpoint(tmp_path / "other", seed=5)
    with pytest.raises(forerun.ForerunError, match=f"trained for .*{shop.target.name}.*other"):
        forerun.load(str(other), draft=str(shop.folder / "medusa"), threads=1)


@pytest.mark.slow
def test_repeating_a_command_repeats_only_the_report(shop, reports, capsys, monkeypatch):
    monkeypatch.setattr(pipeline, "fit", None)
    assert run(shop.command("medusa", shop.folder / "medusa")) == 0
    out, change = capsys.readouterr().out, reports["medusa"]["tokens_per_pass"]
    row = next(line for line in out.splitlines() if line.startswith("tokens per pass"))
    figures = f"{change['before']:.3f} {change['after']:.3f}"
    assert " ".join(row.split()).startswith(f"tokens per pass {figures}")
    assert re.search(r"Expect \d+\.\d\d times plain speed .* 5 guesses takes", out)


@pytest.mark.slow
def test_replies_are_reused(shop, reports, tmp_path, capsys):
    def stored():
        return {path: path.stat().st_mtime_ns for path in shop.data.rglob("*.safetensors")}

    before = stored()
    report = shop.train("distill", tmp_path, "--loss", "tv", "--epochs", 3)
    assert len(before) == NUM_PROMPTS
    assert stored() == before
    assert f"has {NUM_PROMPTS} of the {NUM_PROMPTS} replies" in capsys.readouterr().err
    assert report["acceptance"]["low"] > 0


@pytest.mark.slow
def test_a_spent_budget_cuts_answering_and_training_short(shop, tmp_path):
    report = shop.train("medusa", tmp_path / "out", "--minutes", 1e-9, "--data", tmp_path / "data")
    assert (report["training_prompts"] + report["held_out_prompts"], report["steps"]) == (10, 1)
    assert (tmp_path / "out" / HEADS_FILE).exists()


@pytest.mark.parametrize("method", ["distill", "medusa"])
@pytest.mark.slow
def test_the_target_is_freed_before_fitting_and_a_full_memory_is_named(
    shop, reports, tmp_path, capsys, monkeypatch, method
):
    targets = []

    def load_noting_the_target(settings, **options):
        runtime = load_runtime(settings, **options)
        targets.append(weakref.ref(runtime.target))
        return runtime

    def fit(*arguments):
        assert [target() for target in targets] == [None]
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")  # as torch says it

    monkeypatch.setattr(pipeline, "load_runtime", load_noting_the_target)
    monkeypatch.setattr(pipeline, "fit", fit)
    assert run(shop.command(method, tmp_path)) == 1
    assert "ran out of memory; use shorter prompts" in capsys.readouterr().err


@pytest.mark.slow
def test_the_torch_back_end_a_padded_draft_and_early_ends_work(shop, tmp_path):
    # Many ids end a reply, so some replies have one token. The prompts outgrow the draft's context.
    eos = {"eos_token_id": list(range(40, 60))}
    target = make_checkpoint(tmp_path / "target", vocab_size=288, generation_config=eos)
    draft = make_checkpoint(tmp_path / "draft", noise=0.3, max_position_embeddings=32)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(WORDS))
    flags = "--model", target, "--prompts", prompts, "--data", tmp_path / "data", "--epochs", 2
    flags += "--backend", "torch"
    for report in (
        shop.train("medusa", tmp_path / "heads", *flags),
        shop.train("distill", tmp_path / "distilled", *flags, "--draft", draft),
    ):
        assert 0 < report["held_out_tokens"] < report["held_out_prompts"] * (MAX_TOKENS - 1)


def stop_during_fourth_save(stop, patch):
    save_file, calls = optimise.save_file, []

    def save(tensors, path, metadata):
        calls.append(path)
        if len(calls) == 4:
            path.write_bytes(b"half a checkpoint")
            stop()
        save_file(tensors, path, metadata)

    patch(optimise, "save_file", save)
    patch(optimise, "_SAVE_EVERY_S", 0)


def assert_resumes(shop, method, out, weights, capsys):
    assert not (out / "config.json").exists()
    assert run(shop.command(method, out, "--epochs", 9)) == 1
    assert "unfinished run that differs in epochs" in capsys.readouterr().err
    shop.train(method, out)
    assert "resuming after step 3" in capsys.readouterr().err
    assert (out / weights).read_bytes() == (shop.folder / method / weights).read_bytes()
    assert not (out / "unfinished").exists()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(shop, reports, tmp_path, capsys):
    arguments = shop.command("distill", tmp_path)
    killed = subprocess.run([sys.executable, __file__, *arguments], env=with_tests_importable())
    assert killed.returncode == -signal.SIGKILL
    assert_resumes(shop, "distill", tmp_path, "model.safetensors", capsys)


@pytest.mark.slow
def test_an_interrupted_run_resumes_even_without_its_replies(
    shop, reports, tmp_path, capsys, monkeypatch
):
    with monkeypatch.context() as patch:
        stop_during_fourth_save(lambda: signal.default_int_handler(2, None), patch.setattr)
        assert run(shop.command("medusa", tmp_path)) == 130
    shutil.rmtree(shop.data)
    assert_resumes(shop, "medusa", tmp_path, HEADS_FILE, capsys)


def with_tests_importable():
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def test_a_folder_of_someone_elses_is_left_alone(shop, tmp_path, capsys):
    (tmp_path / "config.json").write_text("mine")
    for out in (tmp_path, tmp_path / "config.json"):
        assert run(shop.command("medusa", out)) == 1
        assert "was not written by `forerun train`" in capsys.readouterr().err
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("config.json", "mine")]


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("medusa", ["--heads", 0], "heads must be a whole number from 1 to 10"),
        ("medusa", ["--minutes", "nan"], "minutes must be"),
        ("medusa", ["--holdout", 1], "holdout must be"),
        ("medusa", ["--epochs", 0], "epochs must be"),
        ("medusa", ["--gamma", 0], "--gamma 0 drafts nothing"),
        ("medusa", ["--device", "abacus"], "'abacus' is not a device"),
        ("medusa", ["--prompts", "few.txt"], "at least 10 distinct prompts"),
        ("medusa", ["--max-tokens", 1, "--data", "data"], "nothing to learn"),
        ("distill", ["--learning-rate", -1], "learning_rate must be"),
        ("distill", ["--loss", "mse"], "loss must be one of kl, tv"),
        ("distill", ["--language", "Welsh"], "--language is for invented prompts"),
        ("distill", ["--draft", "letters", "--out", "letters"], "a model that this run reads"),
    ],
)
def test_mistakes_get_one_line(shop, tmp_path, monkeypatch, capsys, method, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("few.txt").write_text("the same\n" * 30)
    make_checkpoint("letters", vocab_size=30)
    assert run(shop.command(method, "out", *flags)) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ")
    assert not list(Path("out").glob("[!.]*"))
    assert message in last


def test_a_missing_extra_is_named(shop, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run(shop.command("medusa", tmp_path)) == 1
    assert 'pip install ".[torch]"' in capsys.readouterr().err


def test_the_example_prints_distinct_prompts():
    script = Path(__file__).parents[2] / "examples" / "make_training_prompts.py"
    lines = subprocess.check_output([sys.executable, script, "--count", "3000"]).splitlines()
    assert len({json.loads(line)["prompt"] for line in lines}) == len(lines) == 3000


if __name__ == "__main__":  # the process that gets killed
    stop_during_fourth_save(lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
    run(sys.argv[1:])
