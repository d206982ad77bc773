import json
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.analysis.reference import Reference
from forerun.analysis.verify import check_equality
from forerun.backends.interface import Output, chain
from forerun.cli.main import run
from forerun.drafters.model import ModelDrafter
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.sampling import acceptance, sampler
from forerun.sampling.sampler import FreshRandomness
from forerun.settings import Settings
from tests.tiny import make_checkpoint

CHECKS = ("greedy", "seeded", "unseeded")


@pytest.fixture(autouse=True)
def repeatable_unseeded_requests(monkeypatch):
    parent = np.random.default_rng(0)
    monkeypatch.setattr(sampler, "FreshRandomness", lambda: FreshRandomness(parent.spawn(1)[0]))


@pytest.fixture
def verify(capsys, tiny_target):
    def verify(*args, samples=100, as_json=True):
        flags = ["--model", tiny_target, "--threads", 1, "--samples", samples, *args]
        status = run(["verify", *map(str, flags), *["--json"] * as_json])
        out = capsys.readouterr().out
        return status, json.loads(out) if as_json else out

    return verify


@pytest.fixture
def keep_every_guess(monkeypatch):
    def accept(root, target):
        node = root
        while node.children:
            node = node.children[0]
            yield node.token, node
        yield target(node), None

    monkeypatch.setattr(acceptance, "accept_by_matching", accept)


def verdicts(report):
    return [report[check]["verdict"] for check in CHECKS]


def test_a_draft_model_passes_with_every_kind_of_token(verify, tiny_draft):
    status, report = verify("--draft", tiny_draft, "--repetition-penalty", 1.5, samples=500)
    assert (status, report["verdict"], verdicts(report)) == (0, "pass", ["pass"] * 3)
    for check in CHECKS:
        assert min(report[check][kind] for kind in ("accepted", "refused", "bonus")) > 0
    first, second, third, last = report["unseeded"]["positions"]
    assert first["accepted"] + first["refused"] == 0
    assert second["accepted"] + second["refused"] == second["samples"] == 500
    assert third["accepted"] + third["refused"] == third["samples"] > 400
    assert last["bonus"] > 0
    assert report["unseeded"]["missable_bias"] == third["missable_bias"]


@pytest.mark.slow
def test_lookup_passes_and_the_report_says_how_sure_it_is(verify, tmp_path):
    status, text = verify("--draft", "lookup", "--plot", tmp_path / "plot.svg", as_json=False)
    assert status == 0
    for phrase in ("at most 0.1% of runs", "could miss a bias", "PASS"):
        assert phrase in text
    assert "position 3" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_drafter_that_misreports_q_fails(verify, tiny_draft, monkeypatch):
    honest = ModelDrafter.propose

    def misreport(guess):
        """Offers its likeliest token, but claims to have drawn it."""
        if guess.draft_probs is None:
            return guess
        return replace(guess, token=int(guess.draft_probs.argmax()))

    def propose(self, asks):
        answers = honest(self, asks)
        return [{path: list(map(misreport, some)) for path, some in a.items()} for a in answers]

    monkeypatch.setattr(ModelDrafter, "propose", propose)
    status, report = verify("--draft", tiny_draft, samples=200)
    assert (status, verdicts(report)) == (1, ["pass", "pass", "fail"])


@pytest.mark.slow
def test_a_rule_that_redraws_from_p_fails(verify, tiny_draft, monkeypatch):
    monkeypatch.setattr(acceptance, "after_refusal", lambda p, q, x: p)
    status, report = verify("--draft", tiny_draft, samples=2000)
    assert (status, verdicts(report)) == (1, ["pass", "pass", "fail"])
    first, *drafted, last = [position["failed"] for position in report["unseeded"]["positions"]]
    assert (first, any(drafted), last) == (False, True, False)


def test_a_token_that_the_filters_forbid_is_named(verify, tiny_draft, monkeypatch):
    monkeypatch.setattr(acceptance, "after_refusal", lambda p, q, x: np.eye(len(p), dtype="f4")[0])
    status, text = verify("--draft", tiny_draft, as_json=False)
    assert status == 1
    assert "(id 0), which the target never gives there" in text


@pytest.mark.usefixtures("keep_every_guess")
def test_the_first_difference_and_its_gap_are_reported(verify, tiny_target, tiny_draft):
    status, report = verify("Hello", "--draft", tiny_draft)
    assert (status, verdicts(report)) == (1, ["fail", "fail", "pass"])
    with forerun.load(tiny_target, draft="none", threads=1) as engine:
        plain = engine.generate("Hello", max_tokens=48, logprobs=2)
    with forerun.load(tiny_target, draft=tiny_draft, gamma=4, threads=1) as engine:
        wrong = engine.generate("Hello", max_tokens=48)
    index = np.flatnonzero(np.not_equal(plain.token_ids, wrong.token_ids))[0]
    best, second = plain.logprobs[index].top
    assert report["greedy"]["differences"] == [
        {
            "prompt": 1,
            "position": index + 1,
            "plain_token": plain.token_ids[index],
            "speculative_token": wrong.token_ids[index],
            "top_two_gap": pytest.approx(best.logprob - second.logprob, abs=1e-4),
            "rounding_tie": False,
        }
    ]
    _, text = verify("Hello", "--draft", tiny_draft, as_json=False)
    assert f"Greedy reply 1 first differs at position {index + 1}" in text
    assert "FAIL" in text


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--draft none", ["inconclusive"] * 3),
        ("--draft lookup --gamma 0", ["inconclusive"] * 3),
        ("--draft quantized --max-tokens 2", ["inconclusive", "inconclusive", "pass"]),
        ("--draft quantized --top-k 1", ["pass", "pass", "inconclusive"]),
    ],
)
def test_no_drafted_token_is_never_a_pass(verify, args, expected):
    status, report = verify(*args.split())
    assert (status, report["verdict"], verdicts(report)) == (3, "inconclusive", expected)


@pytest.mark.slow
def test_a_silent_plug_in_is_never_a_pass(verify, tiny_draft, tmp_path, monkeypatch):
    (tmp_path / "silent_drafter.py").write_text(
        "class Silent:\n    def propose(self, token_ids, max_tokens):\n        return []\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    silent = "--draft", "py:silent_drafter:Silent"
    status, text = verify(*silent, as_json=False)
    assert status == 3
    assert "INCONCLUSIVE: no drafted token was tested" in text
    status, text = verify(*silent, "--draft", tiny_draft, as_json=False)
    assert status == 3
    assert "INCONCLUSIVE: no guess from py:Silent was accepted" in text


def test_an_early_end_of_text_does_not_cut_the_samples_short(verify, tmp_path):
    model = make_checkpoint(tmp_path, generation_config={"eos_token_id": list(range(0, 256, 2))})
    _, report = verify("--model", model, "--draft", "quantized")
    assert (report["unseeded"]["verdict"], report["unseeded"]["tokens"]) == ("pass", 400)


@pytest.mark.slow
def test_the_torch_back_end_passes_in_sixteen_bits(verify, tiny_draft):
    flags = "--backend", "torch", "--dtype", "bf16", "--max-tokens", 16
    status, report = verify("Hello", "--draft", tiny_draft, *flags)
    assert (status, report["backend"]) == (0, "torch")


@pytest.mark.parametrize(
    ("backend", "lead", "tie"),
    [("torch", 1e-6, True), ("torch", 0.01, False), ("native", 0, False)],
)
def test_rounding_ties_are_told_from_faults(tiny_target, monkeypatch, backend, lead, tie):
    def take_the_runner_up(root, target):
        """When drafting, emit token 1 where plain decoding emits token 0."""
        yield (1 if root.children else target(root)), None

    settings = Settings(model=tiny_target, draft=["skip"], backend=backend, threads=1)
    with load_runtime(settings) as runtime:
        forward = runtime.target.forward

        def two_leaders(segments, **options):
            output = forward(segments, **options)
            logits = output.logits.copy()
            logits[:, :2] = 20, 20 - 20 * lead
            return Output(logits, output.states)

        monkeypatch.setattr(runtime.target, "forward", two_leaders)
        monkeypatch.setattr(acceptance, "accept_by_matching", take_the_runner_up)
        request = replace(runtime.prepare("Hello", Options(max_tokens=8)), gamma=2)
        result = check_equality(runtime, [request])
    (difference,) = result.differences
    assert (difference.position, difference.rounding_tie) == (2, tie)
    assert result.verdict == ("pass" if tie else "fail")


def test_the_reference_equals_one_pass_over_a_long_prompt(tiny_target):
    with load_runtime(Settings(model=tiny_target, draft=["none"], threads=1)) as runtime:
        request = runtime.prepare("abc" * 100, Options())
        reference, tokens = Reference(runtime.target, request), [*request.prompt_ids, 5, 6]
        reference.logits([7])
        whole = chain(runtime.target.new_cache(), tokens, [len(tokens) - 1])
        assert np.array_equal(reference.logits([5, 6]), runtime.target.forward([whole]).logits[0])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--samples 5", "--samples must be a whole number from 100"),
        ("--temperature 0", "greedy is always checked"),
        ("--plot plot.gif", ".png or .svg"),
        ("Hello --raw --context 7", "the context must hold 4 tokens"),
    ],
)
def test_mistakes_end_in_one_line(capsys, tiny_target, args, message):
    assert run(["verify", "--model", str(tiny_target), "--threads", "1", *args.split()]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err.splitlines()[-1]
