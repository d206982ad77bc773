"""The engine's rejection rule, run on synthetic distributions."""

import math
from dataclasses import dataclass

import numpy as np

from forerun import theory
from forerun.analysis.fit import Counts, Fit, Reals, goodness_of_fit, pool
from forerun.arrays import Floats
from forerun.errors import ForerunError
from forerun.sampling import acceptance
from forerun.sampling.guess import Guess
from forerun.sampling.randomness import FreshRandomness, Randomness
from forerun.settings import MAX_GAMMA

LOGIT_DEVIATION = 2.0
FALSE_ALARM_RATE = 0.001

_MAX_VOCAB = 262_144
_MAX_SAMPLES = 10_000_000
_MAX_SCALE = 1000
_MAX_DRAWS = 10**8  # these two keep the longest run to minutes
_MAX_PROBABILITIES = 10**11


@dataclass(frozen=True, kw_only=True)
class Distance:
    """How far the frequencies in a sample lie from the target's probabilities."""

    largest_error: float
    kl_divergence: float  # of the frequencies from the target, in nats
    fit: Fit


@dataclass(frozen=True, kw_only=True)
class Simulation:
    gamma: int
    target: Reals
    draft: Reals
    counts: Counts  # of each token in the output
    kept: Counts  # the rounds that kept 0, 1, ... gamma drafted tokens
    output: Distance
    direct: Distance  # as many tokens drawn straight from the target: the error due to chance

    @property
    def alpha(self) -> float:
        return float(theory.acceptance_rate(self.target, self.draft))

    @property
    def rounds(self) -> int:
        return int(self.kept.sum())

    @property
    def accepted(self) -> int:
        return int(self.kept @ np.arange(self.gamma + 1))

    @property
    def refused(self) -> int:
        return int(self.kept[:-1].sum())

    @property
    def tokens_per_round(self) -> float:
        return 1 + self.accepted / self.rounds


def simulate(
    *, vocab_size: int, draft_scale: float, gamma: int, samples: int, seed: int
) -> Simulation:
    """Emit `samples` tokens. Target and draft keep one distribution each at every position."""
    _check(vocab_size, draft_scale, gamma, samples, seed)
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, LOGIT_DEVIATION, vocab_size)
    target, draft = _softmax(logits), _softmax(logits * draft_scale)
    target_probs, draft_probs = target.astype(np.float32), draft.astype(np.float32)

    random = FreshRandomness(generator)
    tokens: list[int] = []
    kept = np.zeros(gamma + 1, np.int64)
    while len(tokens) < samples:
        root = _draft(draft_probs, gamma, random)
        walk = acceptance.accept_by_rejection(root, lambda node: target_probs, random)
        emitted = [token for token, _ in walk]
        kept[len(emitted) - 1] += 1
        tokens += emitted

    counts = np.bincount(tokens[:samples], minlength=vocab_size)
    return Simulation(
        gamma=gamma,
        target=target,
        draft=draft,
        counts=counts,
        kept=kept,
        output=_distance(counts, target, generator),
        direct=_distance(generator.multinomial(samples, target), target, generator),
    )


def _check(vocab_size: int, draft_scale: float, gamma: int, samples: int, seed: int) -> None:
    for flag, value, low, high in (
        ("--vocab-size", vocab_size, 2, _MAX_VOCAB),
        ("--draft-scale", draft_scale, -_MAX_SCALE, _MAX_SCALE),
        ("--gamma", gamma, 1, MAX_GAMMA),
        ("--samples", samples, 1, _MAX_SAMPLES),
    ):
        if not low <= value <= high:
            raise ForerunError(f"{flag} must be from {low:,} to {high:,}, not {value}")
    if seed < 0:
        raise ForerunError(f"--seed must be 0 or more, not {seed}")
    most = min(_MAX_DRAWS, _MAX_PROBABILITIES // vocab_size) // (gamma + 1)
    if samples > most:
        raise ForerunError(
            f"--samples may be at most {most:,} with this --vocab-size and --gamma; lower one"
        )


def _softmax(logits: Reals) -> Reals:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def _draft(draft_probs: Floats, gamma: int, random: Randomness) -> Guess:
    root = node = Guess(0)
    for _ in range(gamma):
        node.children.append(Guess(random.draw(draft_probs), draft_probs=draft_probs))
        node = node.children[0]
    return root


def _distance(counts: Counts, target: Reals, generator: np.random.Generator) -> Distance:
    shares, seen = counts / counts.sum(), counts > 0
    return Distance(
        largest_error=float(abs(shares - target).max()),
        kl_divergence=math.fsum(shares[seen] * np.log(shares[seen] / target[seen])),
        fit=goodness_of_fit([pool(counts, target)], FALSE_ALARM_RATE, generator),
    )
