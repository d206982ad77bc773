"""A wrong tap or position changes no text, so the drafters' logits are compared with others'.

The engine runs as usual, but a script replaces each guess: right for a while, and then wrong.
"""

from pathlib import Path

import numpy as np
import pytest

import forerun
from forerun.drafters.tapped import states
from forerun.drafters.tapped.dflash import DFlash
from forerun.drafters.tapped.shortlist import Scores
from forerun.sampling.guess import Guess
from tests.cases import slow_after
from tests.drafters.tapped import published
from tests.drafters.tapped.published import CASES, ONE_OF_EACH, PROMPT
from tests.tiny import VOCAB_SIZE
from tests.tiny_gguf import convert

REFERENCES = dict(np.load(Path(__file__).with_name("references.npz")))
RIGHT = {0: 2, 3: 0, 4: 1, 6: 2, 9: 2}  # by the reply's length less 1: the guesses that are right


def drafted(monkeypatch, target, draft, text, **settings):
    """(reply's length less 1, depth) -> the logits there, and the first guess's confidence."""
    seen, chances = {}, []

    def scripted(scores, sampler, _size, path, _count, **_):
        written, start = sampler._length - 1, len(PROMPT) + sampler._length
        if written in RIGHT and list(path) == text[start : start + len(path)]:
            logits = np.full(VOCAB_SIZE, -np.inf)
            logits[scores.ids] = scores.logits
            seen[written, len(path)] = logits, chances[-1] if chances else None
        is_wrong = len(path) >= RIGHT.get(written, 0)
        return [Guess((text[start + len(path)] + is_wrong) % VOCAB_SIZE)]

    def slot(*arguments, real=DFlash.slot):
        scores, chance = real(*arguments)
        chances.append(chance)
        return scores, chance

    monkeypatch.setattr(Scores, "guesses", scripted)
    monkeypatch.setattr(DFlash, "slot", slot)
    with forerun.load(target, draft=draft, gamma=4, threads=2, **settings) as engine:
        reply = engine.generate(PROMPT, max_tokens=14, temperature=0)
    assert reply.token_ids == text[len(PROMPT) :][:14]
    assert list(seen) == [(at, depth) for at, right in RIGHT.items() for depth in range(right + 1)]
    return seen


def largest_error(monkeypatch, name, target, draft, **settings):
    text, tokens, expected = (REFERENCES[f"{name}/{key}"] for key in ("text", "tokens", "logits"))
    errors = []
    for place, (logits, chance) in drafted(
        monkeypatch, target, draft, text.tolist(), **settings
    ).items():
        errors.append(np.abs(logits[tokens[place]] - expected[place]).max())
        errors.append(abs(logits.max() - expected[place].max()))
        if f"{name}/chances" in REFERENCES:
            errors.append(abs(chance - REFERENCES[f"{name}/chances"][place]))
    return max(errors)


@pytest.mark.parametrize("name", CASES)
def test_logits_equal_the_references(pairs, monkeypatch, name):
    assert largest_error(monkeypatch, name, *pairs(name)) < 5e-4


@pytest.mark.parametrize(
    "name", slow_after(1, [*ONE_OF_EACH[:3], "assistant", "assistant for the unified model"])
)
def test_also_when_torch_runs_the_target(pairs, monkeypatch, name):
    assert largest_error(monkeypatch, name, *pairs(name), backend="torch") < 5e-4


@pytest.mark.parametrize("name", ["eagle3 speculators with two layers", "dspark DeepSpec", "mtp"])
def test_also_when_the_prompt_comes_in_pieces(pairs, monkeypatch, name):
    monkeypatch.setattr("forerun.engine.scheduler.chunk_tokens", lambda info: 7)
    monkeypatch.setattr(states, "CPU_CHUNK", 4)
    assert largest_error(monkeypatch, name, *pairs(name)) < 5e-4


@pytest.mark.parametrize(
    "name", slow_after(2, [*ONE_OF_EACH[:-1], "assistant for the unified model"])
)
def test_each_draft_dtype_moves_the_logits_as_far_as_its_bits_imply(pairs, monkeypatch, name):
    def logits(dtype):
        text = REFERENCES[f"{name}/text"].tolist()
        seen = drafted(monkeypatch, *pairs(name), text, draft_dtype=dtype)
        rows = np.array([row for row, _ in seen.values()])
        return rows[np.isfinite(rows)]

    exact = logits("f32")
    q8, q4 = ((logits(dtype) - exact).std() / exact.std() for dtype in ("q8", "q4"))
    # Unrelated logits would give 1.4, and one level of q4 is sixteen of q8's.
    assert 0.002 < q8 < 0.05
    assert 4 * q8 < q4 < 0.6


@pytest.mark.parametrize("name", ["mtp", "mtp with experts"])
@pytest.mark.parametrize("apart", [False, True], ids=["in the model's file", "in its own"])
def test_mtp_from_gguf(pairs, monkeypatch, tmp_path, name, apart):
    folder, layers = pairs(name)[0], published.read_config(pairs(name)[0])["num_hidden_layers"]
    own = (f"blk.{layers}.", "token_embd", "output")

    def keeping(wanted):
        return lambda tensors: [tensors.pop(key) for key in list(tensors) if not wanted(key)]

    target, draft = convert(folder, tmp_path / "model.gguf"), "mtp"
    if apart:
        draft = convert(
            folder, tmp_path / "mtp-model.gguf", edit=keeping(lambda k: k.startswith(own))
        )
        convert(folder, target, edit=keeping(lambda key: not key.startswith(own[0])))
    assert largest_error(monkeypatch, name, target, draft) < 5e-4
