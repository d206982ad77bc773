"""The engine's rejection rule, run on synthetic distributions."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forerun import theory
from forerun.analysis.fit import FALSE_ALARM_RATE, Counts, Fit, Reals, goodness_of_fit, pool
from forerun.declared import Declared, number, option, whole
from forerun.errors import ForerunError
from forerun.sampling import acceptance
from forerun.sampling.guess import Guess
from forerun.sampling.sampler import FreshRandomness
from forerun.settings import MAX_GAMMA

_LOGIT_DEVIATION = 2.0
_MAX_DRAWS = 10**8  # these two keep the longest run to minutes
_MAX_PROBABILITIES = 10**11


@dataclass(frozen=True, kw_only=True)
class Experiment(Declared):
    vocab_size: int = option("How many tokens there are.", whole(2, 262_144), "N", 1000)
    draft_scale: float = option(
        "The draft's logits are the target's times this.", number(-1000, 1000), "X", 0.8
    )
    gamma: int = option("The draft length.", whole(1, MAX_GAMMA), "N", 5)
    samples: int = option("How many tokens to emit.", whole(1, 10**7), "N", 100_000)
    seed: int = option("Fixes the logits and the draws.", whole(0), "N", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        most = min(_MAX_DRAWS, _MAX_PROBABILITIES // self.vocab_size) // (self.gamma + 1)
        if self.samples > most:
            raise ForerunError(
                f"--samples may be at most {most:,} with this --vocab-size and --gamma; lower one"
            )


@dataclass(frozen=True)
class Prediction:
    measured: Any
    predicted: Any


@dataclass(frozen=True, kw_only=True)
class Distance:
    """How far the frequencies in a sample lie from the target's probabilities."""

    largest_error: float
    kl_divergence: float  # of the frequencies from the target, in nats
    fit: Fit


@dataclass(frozen=True, kw_only=True)
class Simulation:
    rounds: int
    acceptance_rate: Prediction
    tokens_per_round: Prediction
    accepted_length_pmf: Prediction  # the shares of rounds that keep 0, 1, ... gamma guesses
    output: Distance
    direct: Distance  # as many tokens drawn straight from the target: the error due to chance
    target: Reals = field(repr=False)
    draft: Reals = field(repr=False)
    counts: Counts = field(repr=False)  # of each token in the output


def simulate(experiment: Experiment) -> Simulation:
    """Target and draft keep one distribution each at every position."""
    gamma, samples = experiment.gamma, experiment.samples
    generator = np.random.default_rng(experiment.seed)
    logits = generator.normal(0, _LOGIT_DEVIATION, experiment.vocab_size)
    target, draft = _softmax(logits), _softmax(logits * experiment.draft_scale)
    target_probs, draft_probs = target.astype(np.float32), draft.astype(np.float32)

    random = FreshRandomness(generator)
    tokens: list[int] = []
    kept = np.zeros(gamma + 1, np.int64)  # the rounds that kept each number of guesses
    while len(tokens) < samples:
        root = node = Guess(0)
        for _ in range(gamma):
            node.children.append(Guess(random.draw(draft_probs), draft_probs=draft_probs))
            node = node.children[0]
        walk = acceptance.accept_by_rejection(root, lambda node: target_probs, random)
        emitted = [token for token, _ in walk]
        kept[len(emitted) - 1] += 1
        tokens += emitted

    alpha, rounds = theory.acceptance_rate(target, draft), int(kept.sum())
    accepted, refused = len(tokens) - rounds, int(kept[:-1].sum())
    counts = np.bincount(tokens[:samples], minlength=len(target))
    return Simulation(
        rounds=rounds,
        acceptance_rate=Prediction(accepted / (accepted + refused), alpha),
        tokens_per_round=Prediction(1 + accepted / rounds, theory.expected_tokens(alpha, gamma)),
        accepted_length_pmf=Prediction(kept / rounds, theory.accepted_length_pmf(alpha, gamma)),
        output=_distance(counts, target, generator),
        direct=_distance(generator.multinomial(samples, target), target, generator),
        target=target,
        draft=draft,
        counts=counts,
    )


def _softmax(logits: Reals) -> Reals:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def _distance(counts: Counts, target: Reals, generator: np.random.Generator) -> Distance:
    shares, seen = counts / counts.sum(), counts > 0
    return Distance(
        largest_error=float(abs(shares - target).max()),
        kl_divergence=math.fsum(shares[seen] * np.log(shares[seen] / target[seen])),
        fit=goodness_of_fit([pool(counts, target)], FALSE_ALARM_RATE, generator),
    )
