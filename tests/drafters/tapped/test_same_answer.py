"""Random drafters for a target of six tokens are right often enough to test the rules with."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.stats import chisquare

import forerun
from forerun.drafters.tapped import shortlist
from forerun.sampling import sampler
from forerun.sampling.sampler import FreshRandomness
from tests.cases import slow_after
from tests.drafters.tapped import published
from tests.drafters.tapped.published import CASES
from tests.drafting import assert_all_origins, finish, outcome
from tests.engine.test_distribution import exact

LETTERS = 6
PROMPT = [0, 1, 2, 3, 4, 5, 3, 1, 4, 1, 5, 2]


def for_letters(config):
    changes = {"vocab_size": LETTERS, "draft_vocab_size": 5, "mask_token_id": 0}
    changes |= {"num_centroids": 3, "centroid_intermediate_top_k": 2}
    return {
        key: for_letters(value) if isinstance(value, dict) else changes.get(key, value)
        for key, value in config.items()
    }


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    @cache
    def make(name):
        folder, case = tmp_path_factory.mktemp("letters"), CASES[name]
        target = published.make_target(folder / "target", case.target, vocab_size=LETTERS)
        case = replace(case, config=for_letters(case.config))
        return target, published.make_drafter(folder / "draft", case)

    return make


@pytest.mark.parametrize(
    ("name", "gamma"),
    slow_after(
        2,
        [
            ("dspark DeepSpec", 3),
            ("eagle3 original", "auto"),
            ("eagle3 original", 3),
            ("dflash z-lab", "auto"),
            ("mtp", 3),
            ("assistant", 3),
            ("assistant", "auto"),
        ],
    ),
)
def test_text_equals_plain_alone_in_a_batch_and_on_a_reused_prefix(letters, name, gamma):
    target, draft = letters(name)
    prompts = [PROMPT[:n] * 3 for n in (1, 5, 12)]
    with (
        forerun.load(target, draft="none", threads=1) as plain,
        forerun.load(
            target, draft=[draft, "lookup"][: 1 + (gamma == "auto")], gamma=gamma, threads=2
        ) as engine,
    ):
        events = []
        for options in ({}, {"temperature": 1.5, "seed": 4}, {"repetition_penalty": 1.7}):
            options["max_tokens"] = 50
            expected = [plain.generate(prompt, **options) for prompt in prompts]
            batch = dict(engine.generate_many(prompts, **options))
            assert [outcome(batch[i]) for i in range(3)] == list(map(outcome, expected))
            longer = prompts[2] + expected[2].token_ids + PROMPT
            events.append(finish(engine, longer, **options))
            assert outcome(events[-1].reply) == outcome(plain.generate(longer, **options))
            assert events[-1].reply.stats.cached_tokens >= len(prompts[2]) - 1
            engine._runtime.forget()
            events.append(finish(engine, prompts[1], **options))
            assert outcome(events[-1].reply) == outcome(expected[1])
        assert not events[-1].reply.stats.cached_tokens
        assert len(engine._runtime._scheduler._speculator.drafters) == 3 + (gamma == "auto")
    if gamma != "auto":
        assert_all_origins(*events)


def p_values(letters, name, monkeypatch, count):
    """Of four-token replies: alone from a cold start, and in batches on a reused prefix."""
    random = FreshRandomness(np.random.default_rng(0))
    monkeypatch.setattr(sampler, "FreshRandomness", lambda: random)
    (target, draft), options = letters(name), {"temperature": 1.5, "top_k": 3}
    with forerun.load(target, draft=draft, gamma=2, threads=1) as engine:
        alone = []
        for _ in range(count):
            engine._runtime.forget()
            alone.append(engine.generate(PROMPT, max_tokens=4, **options))
        batched = [r for _, r in engine.generate_many([PROMPT] * count, max_tokens=4, **options)]
    assert sum(reply.stats.cached_tokens > 0 for reply in batched) > count / 2
    expected, values = exact(target, PROMPT, 3, **options), []
    for replies in (alone, batched):
        assert sum(reply.stats.accepted for reply in replies) > count / 20
        seen = Counter(tuple(reply.token_ids[:3]) for reply in replies)
        assert seen.keys() <= expected.keys()
        cells = np.array([(seen[text], p * count) for text, p in expected.items()])
        rare = cells[:, 1] < 5
        cells = np.vstack([cells[~rare], cells[rare].sum(axis=0)]) if rare.any() else cells
        values.append(chisquare(*cells.T, sum_check=False).pvalue)
    return values


@pytest.mark.parametrize("name", slow_after(1, ["mtp", "dspark DeepSpec", "assistant"]))
def test_unseeded_samples_fit_the_target(letters, name, monkeypatch):
    monkeypatch.setattr(shortlist, "common_size", lambda size: 4)
    assert min(p_values(letters, name, monkeypatch, 300)) > 1e-5


@pytest.mark.slow
def test_a_wrong_account_of_the_draw_fails_that_fit(letters, monkeypatch):
    def flattering(*arguments, guess=shortlist.guess, **options):
        first, *_ = guess(*arguments, **options)
        return [replace(first, draft_probs=first.draft_probs / 20)]

    monkeypatch.setattr(shortlist, "guess", flattering)
    assert max(p_values(letters, "mtp", monkeypatch, 300)) < 1e-5
