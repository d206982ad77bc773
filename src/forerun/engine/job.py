"""A request in progress."""

from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter

from forerun.backends.interface import Cache, Output, Segment
from forerun.drafters.interface import Context, Proposer
from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.draft import Candidate
from forerun.engine.request import Request
from forerun.engine.results import BONUS, CORRECTED, PLAIN, Event, Stats, Tally, Token
from forerun.engine.writer import ReplyWriter
from forerun.errors import ForerunError
from forerun.sampling import acceptance
from forerun.sampling.sampler import Sampler
from forerun.sampling.tree import Node
from forerun.text.codec import Codec

Emit = Callable[[Event | ForerunError], None]


class Job:
    """Any thread may `cancel` it. All else belongs to the engine's thread once it is submitted."""

    cache: Cache  # while it runs. It holds a prefix of `context.tokens`, never the last one

    def __init__(self, request: Request, codec: Codec, gamma: int | None, emit: Emit) -> None:
        self.request = request
        self.gamma = gamma  # None leaves the draft's size to the policy
        self.cancelled = False
        self.finished = False
        self.draft_caches: dict[Proposer, Cache] = {}
        self.cached_tokens = 0
        self.tally = Tally()
        prompt = request.prompt_ids
        sampler = Sampler(request.sampling, prompt, choice=request.choice, grammar=request.grammar)
        self.context = Context(list(prompt), len(prompt), sampler, request.prediction_ids)
        self._writer = ReplyWriter(request, codec)
        self._emit = emit
        self._submitted = self._first_token = perf_counter()
        self._passes = 0
        self._predicted: Counter[bool] = Counter()  # the prediction's rows, by whether kept

    @property
    def written(self) -> int:
        return len(self.context.tokens) - self.context.num_prompt

    @property
    def room(self) -> int:
        return self.request.max_tokens - self.written

    @property
    def unread(self) -> int:
        return len(self.context.tokens) - len(self.cache)

    @property
    def decoding(self) -> bool:
        return self.written > 0 and self.unread == 1

    def cancel(self) -> None:
        self.cancelled = True

    def send(self, event: Event | ForerunError) -> None:
        try:
            if not self.cancelled:
                self._emit(event)
        except Exception:  # the receiver has gone
            self.cancel()

    def segment(self, count: int, rows: Sequence[Candidate]) -> Segment:
        """The next `count` unread tokens. If they are the last, `rows` is the draft they end in."""
        start = len(self.cache)
        tokens = self.context.tokens[start : start + count] + [row.token for row in rows[1:]]
        index = {row.path: i for i, row in enumerate(rows, count - 1)}
        parents = [*range(-1, count - 1), *(index[row.path[:-1]] for row in rows[1:])]
        return Segment(self.cache, tokens, parents, list(index.values()))

    def advance(self, rows: Sequence[Candidate], output: Output) -> tuple[list[Token], list[int]]:
        """Check a scored draft. Returns the new tokens, and the rows below the root to keep."""
        sampler, logits = self.context.sampler, output.logits
        index: dict[Node, int] = {row: i for i, row in enumerate(rows)}
        if sampler.mode == "unseeded":
            walk = acceptance.accept_by_rejection(
                rows[0], lambda node: sampler.probs(logits[index[node]]), sampler.random
            )
        else:
            walk = acceptance.accept_by_matching(
                rows[0], lambda node: sampler.pick(logits[index[node]])
            )
        if self.written:
            self._passes += 1
        else:
            self._first_token = perf_counter()

        tokens: list[Token] = []
        kept: list[int] = []
        row = 0
        for token, node in walk:
            if node is not None:
                origin = rows[index[node]].drafters[0]
                kept.append(index[node])
            else:
                origin = CORRECTED if rows[row].children else BONUS if kept else PLAIN
            tokens.append(self._writer.write(token, origin, logits[row]))
            self.context.tokens.append(token)
            if self._writer.finish_reason:
                self.finished = True
                break
            sampler.push(token)
            row = row if node is None else index[node]
        self.context.hidden = None if output.hidden is None else output.hidden[row].copy()
        self._count(rows, kept, tokens)
        return tokens, kept[: len(tokens) - 1]

    def event(self, tokens: list[Token]) -> Event:
        if not self.finished:
            return Event(tokens=tokens)
        stats = Stats(
            prompt_tokens=self.context.num_prompt,
            completion_tokens=self.written,
            target_passes=self._passes,
            drafted=self.tally.drafted_at.total(),
            accepted=self.tally.accepted_at.total(),
            first_token_s=self._first_token - self._submitted,
            decode_s=perf_counter() - self._first_token if self._passes else 0.0,
            cached_tokens=self.cached_tokens,
            accepted_prediction_tokens=self._predicted[True],
            rejected_prediction_tokens=self._predicted[False],
        )
        return Event(tokens=tokens, reply=self._writer.reply(stats), tally=self.tally)

    def _count(self, rows: Sequence[Candidate], kept: list[int], tokens: list[Token]) -> None:
        tally = self.tally
        tally.origins.update(token.origin for token in tokens)
        if len(rows) == 1:
            return
        tally.drafts += 1
        tally.drafted_at.update(len(row.path) - 1 for row in rows[1:])
        tally.accepted_at.update(range(len(kept)))
        tally.tested_at.update(range(len(kept) + (tokens[-1].origin == CORRECTED)))
        self._predicted.update(
            i in kept for i, row in enumerate(rows) if PredictionDrafter.name in row.drafters
        )
