"""One request's guesses in one round, from all drafters, with the chance that each is kept."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from forerun.drafters.interface import Context, Guess
from forerun.engine.calibration import HitRates, band
from forerun.sampling.tree import Node


@dataclass(eq=False)
class Candidate(Node):
    parent: int = -1  # an index into Draft.nodes
    drafters: tuple[str, ...] = ()  # those that guessed it, the first one first
    confidence: float = 1.0
    kind: Hashable = None  # the guesses whose record it shares
    chance: float = 1.0  # of being kept if its parent is
    reach: float = 1.0  # of being kept: the tokens that its row is expected to add
    covered: float = 0.0  # the sum of its children's chances
    # The drafters that were asked what follows it, and the first guess of each that had one.
    asked: dict[str, int | None] = field(default_factory=dict)
    offered: bool = False  # whether the target will score it


class Draft:
    """A guess that was drawn at random is offered at once and never taken back.

    Dropping one because of what it is, or of what follows it, would bias the rejection rule. Point
    masses can be picked over freely: each is kept exactly when the target would have drawn it.
    """

    def __init__(self, context: Context, depth: int, fixed: int | None, rates: HitRates) -> None:
        self.context = context
        self.depth = depth
        self.fixed = fixed  # the draft length, if the policy has no say
        self.root = Candidate(context.tokens[-1], offered=True)
        self.nodes = [self.root]  # parents before children
        self.num_offered = 1
        self._rates = rates
        self._index = {self.root.path: 0}

    def add(self, node: Candidate, guesses: Sequence[Guess], drafter: str) -> None:
        """Put a drafter's answer under `node`. Call `weigh` after the last one."""
        node.asked[drafter] = guesses[0].token if guesses else None
        self._attach(self._index[node.path], guesses, drafter)

    def weigh(self) -> None:
        for node in self.nodes:
            node.covered = 0.0
        for node in self.nodes[1:]:
            self.nodes[node.parent].covered += node.chance
        for node in self.nodes[1:]:
            parent = self.nodes[node.parent]
            node.reach = parent.reach * node.chance / max(1.0, parent.covered)

    def lineage(self, node: Candidate) -> Iterator[Candidate]:
        """The node, then its ancestors."""
        yield node
        while node.path:
            node = self.nodes[node.parent]
            yield node

    def offer(self, node: Candidate) -> None:
        for ancestor in self.lineage(node):
            if ancestor.offered:
                break
            ancestor.offered = True
            self.num_offered += 1

    def best_chain(self) -> list[Candidate]:
        """The likeliest line of guesses, the root left out."""
        chain, node = [], self.root
        while node.children:
            node = max(self._children(node), key=lambda child: (child.offered, child.chance))
            chain.append(node)
        return chain

    def clear(self) -> None:
        """Drop all guesses. None may have been offered."""
        self.root.children.clear()
        self.root.covered, self.root.asked = 0.0, {}
        self.nodes, self._index = [self.root], {(): 0}

    def seal(self) -> list[Candidate]:
        """Unlink what is not offered, so that the rules see only the rows, which are returned."""
        rows = [node for node in self.nodes if node.offered]
        for node in rows:
            node.children = [child for child in self._children(node) if child.offered]
        return rows

    def truths(self, emitted: Sequence[int]) -> dict[Candidate, int]:
        """Each node that the reply passed through, offered or not, and the token that followed."""
        indices = (self._index.get(tuple(emitted[:depth])) for depth in range(len(emitted)))
        return {self.nodes[i]: t for i, t in zip(indices, emitted, strict=True) if i is not None}

    def _children(self, node: Candidate) -> list[Candidate]:
        return [self.nodes[self._index[child.path]] for child in node.children]

    def _attach(self, index: int, guesses: Sequence[Guess], drafter: str) -> None:
        parent = self.nodes[index]
        if len(parent.path) >= self.depth or not guesses:
            return
        if parent.children:
            opinions = {guess.token: guess.confidence for guess in guesses}
            for rival in self._children(parent):
                self._reconsider(rival, drafter, opinions.get(rival.token, 0.0))
        for guess in guesses:
            path = (*parent.path, guess.token)
            at = self._index.setdefault(path, len(self.nodes))
            if at == len(self.nodes):
                drawn = guess.draft_probs is not None
                kind = (drafter, self.context.sampler.mode, drawn, band(guess.confidence))
                chance = self._rates.estimate(kind, guess.confidence)
                self.nodes.append(
                    Candidate(
                        guess.token, None, [], path, index, (), guess.confidence, kind, chance
                    )
                )
                parent.children.append(self.nodes[at])
            node = self.nodes[at]
            node.drafters += (drafter,)
            if guess.draft_probs is not None:
                node.draft_probs = guess.draft_probs
                parent.children.sort(key=lambda child: child is not node)
                self.offer(node)
            self._attach(at, guess.then, drafter)

    def _reconsider(self, node: Candidate, drafter: str, opinion: float) -> None:
        """A second drafter's view of a guess makes it another kind of guess."""
        mode = self.context.sampler.mode
        node.kind = (node.drafters[0], drafter, mode, band(node.confidence, 2), band(opinion, 2))
        odds = node.chance / (1.001 - node.chance) * (0.15 + opinion) / (1.15 - opinion) * 2
        node.chance = self._rates.estimate(node.kind, max(opinion, odds / (1 + odds)))
