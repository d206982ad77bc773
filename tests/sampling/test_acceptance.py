import itertools

import numpy as np
import pytest

from forerun.policy.draft import Node
from forerun.sampling import acceptance
from forerun.sampling.sampler import FreshRandomness
from tests.enumeration import distribution, largest_error

P, Q = np.float32([0.45, 0.45, 0.10]), np.float32([0.02, 0.38, 0.60])


def table(seed):
    """A distribution for every history of up to three tokens; some tokens are impossible."""
    rng, rows = np.random.default_rng(seed), {}
    for path in (p for n in range(4) for p in itertools.product(range(3), repeat=n)):
        weights = rng.dirichlet(np.ones(3)) * (np.arange(3) != rng.integers(6))
        rows[path] = (weights / weights.sum()).astype(np.float32)
    return rows


def three_tokens(p, q, siblings, random):
    text = ()
    while len(text) < 3:
        root = node = Node(0, path=text)
        for _ in range(2 - len(text)):
            token = random.draw(q[node.path])
            node.children = [Node(token, draft_probs=q[node.path], path=(*node.path, token))]
            others = [(token + i) % 3 for i in range(1, 1 + siblings)]
            node.children += [Node(other, path=(*node.path, other)) for other in others]
            node = node.children[0]
        walk = acceptance.accept_by_rejection(root, lambda node: p[node.path], random)
        text += tuple(token for token, _ in walk)
    return text


def error(seed, siblings):
    p, q = table(seed), table(seed + 100)
    texts = itertools.product(range(3), repeat=3)
    exact = {text: np.prod([p[text[:i]][text[i]] for i in range(3)]) for text in texts}
    return largest_error(distribution(lambda random: three_tokens(p, q, siblings, random)), exact)


@pytest.mark.parametrize("siblings", [0, 1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_rejection_gives_exactly_the_targets_distribution(seed, siblings):
    assert error(seed, siblings) < 1e-6


def test_a_rule_that_redraws_from_p_fails_the_same_test(monkeypatch):
    monkeypatch.setattr(acceptance, "after_refusal", lambda p, q, x: p)
    assert error(0, 0) > 0.01


def first_token(p, q, token, random):
    root = Node(0, children=[Node(token, draft_probs=q)])
    return next(acceptance.accept_by_rejection(root, lambda node: p, random))


def test_frequencies_equal_p_with_real_random_numbers():
    random = FreshRandomness(np.random.default_rng(0))
    tokens = [first_token(P, Q, random.draw(Q), random)[0] for _ in range(30_000)]
    np.testing.assert_allclose(np.bincount(tokens) / len(tokens), P, atol=0.01)


class Always:
    def __init__(self, number):
        self.random = lambda: number


def test_an_impossible_token_is_refused_even_by_a_draw_of_zero():
    assert first_token(np.float32([0, 1, 0]), Q, 0, FreshRandomness(Always(0.0))) == (1, None)


def test_a_forced_refusal_where_p_equals_q_draws_from_p():
    random = FreshRandomness(Always(0.95))
    random.flip = lambda chance: False
    with np.errstate(all="raise"):
        assert first_token(P, P, 0, random) == (2, None)


def test_matching_follows_the_target_and_asks_about_no_other_node():
    right = Node(2, children=[Node(9)])
    root = Node(0, children=[Node(1), right])
    walk = acceptance.accept_by_matching(root, {root: 2, right: 5}.__getitem__)
    assert list(walk) == [(2, right), (5, None)]
