import numpy as np
import pytest

from forerun.drafters.tapped.shortlist import Scores
from forerun.drafters.trees import best_tree
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler

SCORES = Scores(np.array([7, 2, 9, 4]), np.float32([3, 2, 1, 0]))


@pytest.mark.parametrize(
    ("options", "path", "expected"),
    [
        ({}, (), [7, 2]),
        ({"logit_bias": {4: -100}}, (), [7, 2]),
        ({"logit_bias": {7: -100}}, (), [2, 9]),
        ({"logit_bias": {4: 5}}, (), [4, 7]),
        ({"presence_penalty": 1.5}, (7,), [2, 7]),
    ],
)
def test_a_ranking_follows_the_requests_options(options, path, expected):
    sampler = Sampler(SamplingParams(temperature=0, **options), [])
    assert [guess.token for guess in SCORES.guesses(sampler, 10, path, 2)] == expected


@pytest.mark.parametrize("seed", range(8))
def test_with_a_seed_the_first_guess_is_what_the_same_logits_would_pick(seed):
    sampler, logits = Sampler(SamplingParams(temperature=3, seed=seed), []), np.full(10, -np.inf)
    logits[SCORES.ids] = SCORES.logits
    assert SCORES.guesses(sampler, 10, (), 1)[0].token == sampler.pick(np.float32(logits))


@pytest.mark.parametrize("options", [{}, {"logit_bias": {7: -100}}])
@pytest.mark.parametrize("may_draw", [False, True])
def test_an_unseeded_guess_is_drawn_only_if_the_drafter_may_draw(options, may_draw):
    sampler = Sampler(SamplingParams(temperature=1, **options), [])
    first, second = SCORES.guesses(sampler, 10, (), 2, may_draw=may_draw)
    assert (first.draft_probs is not None, second.draft_probs) == (may_draw, None)


def test_only_paths_in_the_tree_are_continued():
    asked = []

    def following(path):
        asked.append(path)
        return [(len(asked), 0.6), (0, 0.3)]

    first, second = best_tree(following, 3, 4)
    assert asked == [(), (1,), (1, 2), (0,)]
    assert [first.children[0].children[0].token, second.children] == [3, []]
