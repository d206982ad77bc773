"""The unit of a draft. Drafters make trees of guesses, and the acceptance rules walk down them."""

from dataclasses import dataclass, field

from forerun.arrays import Floats


@dataclass(eq=False)
class Guess:
    """A token, and the guesses at what follows it. A draft's root is the last token known."""

    token: int
    confidence: float = 1.0  # the drafter's own estimate that this is right if its parent is
    # The distribution that `token` was really drawn from; None for a point mass. A guess has at
    # most one child that was drawn, and that child comes first.
    draft_probs: Floats | None = None
    children: list["Guess"] = field(default_factory=list)

    def child(self, token: int) -> "Guess | None":
        return next((child for child in self.children if child.token == token), None)
