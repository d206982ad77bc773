"""How a drafter's choices become guesses: one chain, or a tree of the likeliest paths."""

import heapq
from collections.abc import Callable, Sequence

from forerun.drafters.interface import Answer, Path
from forerun.sampling.guess import Guess

EVEN_MATCH = 3  # a match of this many tokens is first taken to go on half of the time
MAX_NODES = 32

Ranking = Sequence[tuple[int, float]]  # (token, confidence), likeliest first


def one_chain(links: Sequence[tuple[int, float]]) -> Answer:
    """Each token, with its confidence, follows the one before it."""
    guesses: list[Guess] = []
    for token, confidence in reversed(links):
        guesses = [Guess(token, confidence, children=guesses)]
    return {(): guesses}


def copied_chain(tokens: Sequence[int], matched: int) -> Answer:
    """`tokens` are copied from a place whose last `matched` tokens agree with the text.

    The longer a match has held, the likelier it is to go on. The policy learns how likely.
    """
    return one_chain([(t, run / (run + EVEN_MATCH)) for run, t in enumerate(tokens, matched)])


def best_tree(
    following: Callable[[Path], Ranking], depth: int, size: int, least_reach: float = 0.0
) -> list[Guess]:
    """The `size` likeliest paths. `following` is asked only about paths that are among them."""
    roots: list[Guess] = []
    # (-the chance of a path, a tie-break, its parent's chance and path, its rank, its siblings)
    frontier: list[tuple[float, int, float, Path, int, Ranking, list[Guess]]] = []

    def offer(
        order: int, reach: float, parent: Path, rank: int, choices: Ranking, siblings: list[Guess]
    ) -> None:
        if rank < len(choices) and (chance := reach * choices[rank][1]) >= least_reach:
            heapq.heappush(frontier, (-chance, order, reach, parent, rank, choices, siblings))

    offer(-1, 1.0, (), 0, following(()) if depth else (), roots)
    for taken in range(size):
        if not frontier:
            break
        minus_chance, _, reach, parent, rank, choices, siblings = heapq.heappop(frontier)
        siblings.append(node := Guess(*choices[rank]))
        offer(2 * taken + 1, reach, parent, rank + 1, choices, siblings)
        if len(path := (*parent, node.token)) < depth and taken + 1 < size:
            offer(2 * taken, -minus_chance, path, 0, following(path), node.children)
    return roots
