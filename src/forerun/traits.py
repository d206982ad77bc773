"""All that the policy knows of a drafter before it has measured anything."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Traits:
    # A stepwise drafter guesses one token deeper at each call, and is called again for as long as
    # that pays. Any other is asked once a round, about the root, and answers with a whole tree.
    stepwise: bool = False
    trees: bool = True  # whether one step can continue several branches
    by_levels: bool = False  # whether a step can continue only what follows a place it has read
    step_bytes: float = 0  # the weights that one step reads: the first idea of its cost
    # If it wants the taps of a whole prompt: what that adds to the target's time for the prompt.
    prefill_share: float | None = None
