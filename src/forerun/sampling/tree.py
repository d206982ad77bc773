"""A draft: the tree of guesses that one pass checks."""

from dataclasses import dataclass, field

from forerun.arrays import Floats


@dataclass(eq=False)
class Node:
    """A token and the guesses at what follows it. A draft's root is the last token known."""

    token: int
    # The distribution that `token` was really drawn from; None for a point mass. A node has at
    # most one child that was drawn, and that child comes first.
    draft_probs: Floats | None = None
    children: list["Node"] = field(default_factory=list)
    path: tuple[int, ...] = ()  # the guesses from the root to this one, itself included

    def child(self, token: int) -> "Node | None":
        return next((child for child in self.children if child.token == token), None)
