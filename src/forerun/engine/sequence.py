"""One request's tokens, and the target's KV cache of them. Nothing else commits to that cache."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.backends.interface import Cache, Output, Segment
from forerun.drafters.interface import Context
from forerun.engine.results import BONUS, CORRECTED, PLAIN
from forerun.engine.task import Task
from forerun.policy.draft import Node
from forerun.sampling import acceptance
from forerun.sampling.guess import Guess
from forerun.sampling.sampler import Sampler


class Choice(NamedTuple):
    """A token of the reply."""

    token: int
    origin: str
    row: int  # the row of the draft from whose logits it was chosen
    accepted: Node | None  # the guess that it confirms, if any


class TokenSequence:
    def __init__(self, request: Task) -> None:
        prompt = request.prompt_ids
        sampler = Sampler(
            request.sampling,
            prompt,
            choice=request.choice,
            grammar=request.grammar,
            rules=request.rules,
        )
        self.tokens = list(prompt)
        self.context = Context(
            self.tokens, len(prompt), sampler, request.prediction_ids, request.source, request.cold
        )
        self._max_tokens = request.max_tokens

    @property
    def cache(self) -> Cache:
        assert self.context.target_cache is not None, "the request is not running"
        return self.context.target_cache

    @property
    def written(self) -> int:
        return len(self.tokens) - self.context.num_prompt

    @property
    def room(self) -> int:
        return self._max_tokens - self.written

    @property
    def unread(self) -> int:
        return len(self.tokens) - len(self.cache)

    @property
    def decoding(self) -> bool:
        return self.written > 0 and self.unread == 1

    def detach(self) -> Cache:
        """Give up the cache."""
        cache, self.context.target_cache = self.cache, None
        return cache

    def among_next(self, count: int, places: range) -> range:
        """Which of the next `count` unread tokens stand at these places."""
        start = len(self.cache)
        return range(max(0, places.start - start), min(count, places.stop - start))

    def segment(self, count: int, rows: Sequence[Node], scored: range) -> Segment:
        """The next `count` unread tokens. If they are the last, `rows` is the draft they end in.

        The draft gets logits, and before it the tokens at the places in `scored`.
        """
        start = len(self.cache)
        tokens = self.tokens[start : start + count] + [row.token for row in rows[1:]]
        index = {row.path: i for i, row in enumerate(rows, count - 1)}
        parents = [*range(-1, count - 1), *(index[row.path[:-1]] for row in rows[1:])]
        logit_rows = [*self.among_next(count, scored), *index.values()]
        return Segment(self.cache, tokens, parents, logit_rows)

    def verify(self, rows: Sequence[Node], output: Output) -> Iterator[Choice]:
        """Walk down a scored draft, appending each token. The caller may stop after any of them."""
        sampler = self.context.sampler
        index: dict[Guess, int] = {row: i for i, row in enumerate(rows)}
        if sampler.mode == "unseeded":
            walk = acceptance.accept_by_rejection(
                rows[0], lambda guess: sampler.probs(output.row(index[guess])), sampler.random
            )
        else:
            walk = acceptance.accept_by_matching(
                rows[0], lambda guess: self._pick(output, index[guess])
            )
        row = 0
        for token, guess in walk:
            self.tokens.append(token)
            if guess is None:
                origin = CORRECTED if rows[row].children else BONUS if row else PLAIN
                yield Choice(token, origin, row, None)
            else:
                node = rows[index[guess]]
                yield Choice(token, node.drafters[0], row, node)
                row = index[guess]
            sampler.push(token)

    def commit(self, count: int, choices: Sequence[Choice]) -> None:
        """Keep the segment's `count` known tokens, and the guesses that later choices followed."""
        self.cache.commit([*range(count), *(count - 1 + choice.row for choice in choices[1:])])

    def _pick(self, output: Output, row: int) -> int:
        sampler = self.context.sampler
        token = output.favourite(row) if sampler.mode == "greedy" else None
        if token is not None and sampler.keeps_ranks([token]):
            return token
        return sampler.pick(output.row(row))
