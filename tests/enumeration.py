"""The exact distribution of a random procedure, by running it down every branch."""

from collections import Counter

import numpy as np


class _Script:
    """A Randomness that repeats given choices, then takes first options and notes the others."""

    def __init__(self, choices, branches):
        self.probability = 1.0
        self._choices, self._branches, self._made = choices, branches, []

    def flip(self, chance):
        chance = min(1.0, chance)
        return bool(self.draw([1 - chance, chance]))

    def draw(self, probs):
        if len(self._made) < len(self._choices):
            choice = self._choices[len(self._made)]
        else:
            choice, *others = np.flatnonzero(probs).tolist()
            self._branches.extend([*self._made, other] for other in others)
        self._made.append(choice)
        self.probability *= float(probs[choice]) / float(np.sum(probs, dtype=np.float64))
        return choice


def distribution(procedure):
    """`procedure(randomness)` must depend on nothing else, and return something hashable."""
    outcomes, branches = Counter(), [[]]
    while branches:
        script = _Script(branches.pop(), branches)
        outcome = procedure(script)
        outcomes[outcome] += script.probability
    return outcomes


def largest_error(actual, expected):
    return max(abs(actual.get(key, 0) - expected.get(key, 0)) for key in {*actual, *expected})
