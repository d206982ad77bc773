"""Unseeded sampling through the whole engine has the target's distribution."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.stats import chisquare

import forerun
from forerun.drafters import model as model_drafter
from forerun.drafters.lookup import LookupDrafter
from forerun.policy.draft import Draft
from forerun.sampling import acceptance, sampler
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import FreshRandomness
from tests.drafting import Clock, assemble, assert_all_origins, costed, finish
from tests.enumeration import distribution, largest_error
from tests.native import open_model, score
from tests.tiny import make_checkpoint, save_tensors
from tests.vocabularies import byte_level, metaspace

# A row costs nothing, a little or a lot.
COSTS = {"flat": lambda n: 1.0, "sloped": lambda n: 1 + n / 8, "stepped": lambda n: 1 + (n > 2)}


def exact(folder, prompt, length, **options):
    model, rule = open_model(folder), sampler.Sampler(SamplingParams(**options), prompt)
    texts = {(): 1.0}
    for _ in range(length):
        texts = {
            (*text, token): weight * float(p)
            for text, weight in texts.items()
            for token, p in enumerate(rule.probs(score(model, [*prompt, *text])[-1], text))
            if p > 0
        }
    return texts


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    def make(vocab_size):
        folders = (tmp_path_factory.mktemp("letters") for _ in range(2))
        return [
            make_checkpoint(folder, vocab_size=vocab_size, noise=noise)
            for folder, noise in zip(folders, (0, 0.6), strict=True)
        ]

    return make


def enumerated_error(pair, monkeypatch, cost, gamma="auto"):
    folder, draft_folder = pair(3)
    prompt, options, events = [0, 1, 2, 1, 0, 0, 2, 2, 1], {"temperature": 2.0}, []
    clock = Clock()
    target = costed(open_model(folder), clock, COSTS[cost])
    draft = costed(open_model(draft_folder, "q4"), clock, lambda rows: 0.03)

    def reply(random):
        clock.now = 0.0
        monkeypatch.setattr(sampler, "FreshRandomness", lambda: random)
        settings = {"gamma": gamma, "cache_budget": 10**8, "clock": clock}
        with assemble(folder, target, draft, [LookupDrafter()], **settings) as runtime:
            events.append(finish(runtime, prompt, max_tokens=4, **options))
        return tuple(events[-1].reply.token_ids)

    actual = distribution(reply)
    assert_all_origins(*events)
    return largest_error(actual, exact(folder, prompt, 4, **options))


@pytest.mark.parametrize(("cost", "gamma"), [*itertools.product(COSTS, ["auto"]), ("flat", 2)])
@pytest.mark.slow
def test_policy_and_rule_together_are_exact(pair, monkeypatch, cost, gamma):
    assert enumerated_error(pair, monkeypatch, cost, gamma) < 1e-6


def redraw_from_p(monkeypatch):
    monkeypatch.setattr(acceptance, "after_refusal", lambda p, q, x: p)


def trim_drawn_guesses(monkeypatch):
    seal = Draft.seal

    def biased(draft):
        for node in draft.nodes[1:]:
            node.offered &= draft.nodes[node.parent].offered and node.confidence > 0.3
        return seal(draft)

    monkeypatch.setattr(Draft, "seal", biased)


def report_unfiltered_q(monkeypatch):
    guess = model_drafter.guess

    def biased(sampler, logits, path, width):
        q = np.exp(logits) / np.exp(logits).sum()
        return [replace(guess(sampler, logits, path, width)[0], draft_probs=q)]

    monkeypatch.setattr(model_drafter, "guess", biased)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [redraw_from_p, trim_drawn_guesses])
def test_the_enumeration_catches_a_wrong_rule_and_a_wrong_policy(pair, monkeypatch, fault):
    fault(monkeypatch)
    assert enumerated_error(pair, monkeypatch, "flat", 2) > 1e-3


def fit(pair, monkeypatch, draft, filters):
    folder, draft_folder = pair(8)
    prompt, options = [*range(8), 3, 1, 4, 1, 5, 2, 6], {"temperature": 0.8, **filters}
    draft = draft_folder if draft == "model" else draft
    return p_value(folder, draft, monkeypatch, prompt, options, 1200)


def p_value(folder, draft, monkeypatch, prompt, options, count):
    """Of that many four-token replies, of which the middle two tokens are drafted."""
    random = FreshRandomness(np.random.default_rng(0))
    monkeypatch.setattr(sampler, "FreshRandomness", lambda: random)
    with forerun.load(folder, draft=draft, gamma=2, threads=1) as engine:
        events = [finish(engine, prompt, max_tokens=4, **options) for _ in range(count)]
    assert_all_origins(*events)
    counts = Counter(tuple(event.reply.token_ids[:3]) for event in events)
    expected = exact(folder, prompt, 3, **options)
    assert counts.keys() <= expected.keys()
    cells = np.array([(counts[text], p * len(events)) for text, p in expected.items()])
    rare = cells[:, 1] < 5
    cells = np.vstack([cells[~rare], cells[rare].sum(axis=0)]) if rare.any() else cells
    assert len(cells) > 3
    return chisquare(*cells.T, sum_check=False).pvalue


FITS = [("model", {"top_k": 3}), ("lookup", {"top_p": 0.7}), ("recycle", {"top_k": 3})]


@pytest.mark.parametrize(("draft", "filters"), [*FITS, ("model", {"top_p": 0.7})])
@pytest.mark.slow
def test_samples_fit_the_target(pair, monkeypatch, draft, filters):
    assert fit(pair, monkeypatch, draft, filters) > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [(byte_level, metaspace), (metaspace, byte_level)])
def test_samples_fit_the_target_across_tokenizers(tmp_path, monkeypatch, kinds):
    """Both models favour a few letters, so that the draft is often right."""
    folders = []
    for kind in kinds:
        folders.append(make_checkpoint(tmp_path / kind.__name__, tokenizer=kind()))
        favour(folders[-1], [kind().token_to_id(text) for text in ("a", "o", "r", "or")])
    prompt = kinds[0]().encode("The keeper").ids
    assert p_value(*folders, monkeypatch, prompt, {"top_k": 4, "temperature": 1.5}, 600) > 0.001


def favour(folder, tokens):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 2  # which stays in the stream
    tensors["lm_head.weight"][tokens, 0] = 4
    save_tensors(folder / "model.safetensors", tensors)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [redraw_from_p, report_unfiltered_q])
def test_the_fit_catches_a_wrong_rule_and_a_wrong_q(pair, monkeypatch, fault):
    fault(monkeypatch)
    assert fit(pair, monkeypatch, "model", {"top_k": 3}) < 1e-6
