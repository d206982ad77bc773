"""The drafter for a model with another tokenizer. Its guesses are all point masses.

So unseeded sampling keeps fewer of them than of a draft that shares the target's tokenizer.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np

from forerun.arrays import Floats
from forerun.backends.interface import Model, Segment
from forerun.chat.formats import GENERIC
from forerun.chat.messages import Chat, Message
from forerun.chat.template.renderer import template_of
from forerun.chat.template.rewrites import Fit
from forerun.chat.template.whole import render_whole
from forerun.drafters.excerpt import Excerpt, first_excerpt
from forerun.drafters.foreign.transcript import Continuation, PrefixIndex, Reader
from forerun.drafters.foreign.tree import LOOKBACK, GuessTree
from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState, Footprint, Path
from forerun.drafters.model import race_guesses
from forerun.errors import ForerunError, RequestError
from forerun.sampling.guess import Guess
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.spelling import Speller, split_unfinished
from forerun.traits import Traits

# The draft's cache holds at most this many tokens for each of the target's, and this many more.
_TOKENS_PER_TOKEN, _SPARE_TOKENS = 2, 256
_DRAFT_SHARE = 0.125  # of the draft's context is kept free for guesses
_CHARACTER_BYTES = 4  # in UTF-8, and so the most tokens that one character takes
_LOOKAHEAD = 2  # tokens past the deepest guess, after which it will hardly be cut differently
_LOOKAHEAD_STEPS = 24  # enough for those tokens or an indent, a character at a time
# A chat is rendered on the engine's thread, so that work is bounded.
_MAX_MESSAGES = 63
_TOKEN_CHARS = 6  # ordinary text has fewer characters than this for each token

_Work = Generator[Segment, Floats, Answer]


class ForeignState(DraftState):
    def __init__(self, context: Context, drafter: "ForeignDrafter", earlier: Self | None) -> None:
        super().__init__(context)
        self._drafter = drafter
        self._target = drafter.target_speller
        ids, unfinished = self._opening()
        self.excerpt: Excerpt = (
            earlier.excerpt if earlier else first_excerpt(drafter.model, ids, context)
        )
        if earlier and drafter.model.info.on_cpu:
            read = earlier.reader.reusable(self.excerpt.of(ids))
            self.excerpt = self.excerpt.continued(read, len(ids), drafter.model.info.context)
        self.reader: Reader = Reader(
            drafter.model, drafter.speller, drafter.index, self.excerpt.of(ids)
        )
        self.reader.extend(unfinished, self._window)
        if earlier:
            self.reader.reuse(earlier.reader)
        else:
            self.reader.restore(context.disk)
        self._seen = len(context.tokens)  # the target's tokens that the reader has been given
        self._tree = GuessTree(self._target, context.tokens[-LOOKBACK:])

    @property
    def can_guess(self) -> bool:
        return not self.reader.is_empty

    @property
    def unread(self) -> int:
        return self.reader.unread

    def prefill(self) -> None:
        self.reader.prefill()

    def commit(self) -> None:
        tokens = self.context.tokens
        self.reader.extend(self._text(self._seen), self._window)
        self._seen, self._tree = len(tokens), GuessTree(self._target, tokens[-LOOKBACK:])

    def close(self) -> Self | None:
        self.reader.end_round()
        self.reader.keep(self.context.disk)
        del self.context
        return self

    def answer(self, paths: Sequence[Path], depth: int, width: int) -> _Work:
        """Yields the draft model's passes, and is sent their logits."""
        yield from self._step(paths)
        # Nobody will ask what follows the deepest guess, which is needed to confirm it.
        for _ in range(_LOOKAHEAD_STEPS if max(map(len, paths)) + LOOKBACK >= depth else 0):
            tip = self._likeliest_path()
            in_space = self._target.join(tip[-1:]).isspace()  # a run may be one token in the end
            is_open = len(tip) < depth + _LOOKAHEAD or in_space
            if len(tip) < depth or not is_open or not self._tree.leads(tip):
                break
            yield from self._step([tip])
        return {path: self._guesses(path, width) for path in self._tree.take_changed()}

    def _step(self, paths: Sequence[Path]) -> Generator[Segment, Floats, None]:
        """Continue these places by at least one whole character."""
        reader, tree = self.reader, self._tree
        told = {path: self._target.join(path) for path in paths if not tree.has_guessed(path)}
        wanted = [ids for text in told.values() for ids in reader.readings(text)]
        for _ in range(_CHARACTER_BYTES):
            yield from reader.read(wanted + [each.ids for p in paths for each in tree.leads(p)])
            for path in paths:
                ready = [lead for lead in tree.leads(path) if reader.has_read(lead.ids)]
                for lead in ready:
                    tree.follow(path, lead, self._crossing(reader.after(lead.ids)))
                if path in told and not ready:
                    ways, others = reader.after_text(told[path])
                    tree.start(path, self._crossing(ways), others)
            told, wanted = {}, []
            paths = [path for path in paths if any(lead.unfinished for lead in tree.leads(path))]
            if not paths:
                return

    def _crossing(self, ways: Iterable[Continuation]) -> list[Continuation]:
        """A special token that the target lacks, such as the draft's own EOS, makes no guess."""
        codec, other = self._drafter.speller.codec, self._target.codec
        return [w if _crosses(w.ids[-1], codec, other) else w._replace(data=b"") for w in ways]

    def _guesses(self, path: Path, width: int) -> list[Guess]:
        confidences, sampler = self._tree.confidences(path), self.context.sampler
        if sampler.mode != "seeded" or not confidences:
            return [Guess(*pair) for pair in confidences.items()][:width]
        values = np.array(list(confidences.values()))
        probs = np.zeros(max(confidences) + 1, np.float32)
        probs[list(confidences)] = (values / values[0]) ** (1 / (sampler.params.temperature or 1))
        guesses = race_guesses(sampler, probs, path, width)
        return [replace(each, confidence=each.confidence * values.sum()) for each in guesses]

    def _likeliest_path(self) -> Path:
        path: Path = ()
        while best := self._guesses(path, 1):
            path += (best[0].token,)
        return path

    @property
    def _chat(self) -> Chat | None:
        return self.context.source if isinstance(self.context.source, Chat) else None

    @property
    def _window(self) -> int:
        budgeted = _TOKENS_PER_TOKEN * len(self.context.tokens) + _SPARE_TOKENS
        return min(budgeted, self._drafter.window)

    def _opening(self) -> tuple[list[int], bytes]:
        """The draft's tokens for the text so far, and the start of a character that they lack."""
        context, codec, window = self.context, self._drafter.speller.codec, self._window
        chat = _render_chat(codec, self._chat, window)
        first = 0 if chat is None else context.num_prompt
        recent = max(first, len(context.tokens) - window)
        data, unfinished = split_unfinished(self._text(recent))
        text = (chat if chat and recent == first else "") + data.decode(errors="replace")
        try:
            ids = codec.opened(codec.encode(text)) if chat is None else codec.encode(text)
        except RequestError:  # it has a word that the vocabulary lacks, so start from the reply
            ids = []
        return [i for i in ids if i < self._drafter.model.info.vocab_size], unfinished

    def _text(self, start: int) -> bytes:
        """The bytes of the target's tokens from there on."""
        context, codec = self.context, self._target.codec
        tokens = context.tokens[start:]
        if start == 0 and tokens[0] == codec.bos_id:  # the draft has its own
            del tokens[0]
        is_answer = self._chat and not self._chat.continue_final
        opens = start == 0 or (is_answer and start == context.num_prompt)
        if opens and tokens and codec.is_text(tokens[0]):  # whose space the decoder may strip
            return codec.piece(tokens[0], None) + self._target.join(tokens[1:])
        return self._target.join(tokens)


class ForeignDrafter(Drafter[ForeignState]):
    name = "model"

    def __init__(self, model: Model, codec: Codec, target_codec: Codec, vocab_size: int) -> None:
        """`vocab_size` is the target's."""
        info = model.info
        self.model = model
        self.traits = Traits(stepwise=True, trees=info.trees, step_bytes=info.pass_bytes())
        self.footprint = replace(
            Footprint.of(info),
            cache_bytes_per_token=_TOKENS_PER_TOKEN * info.cache_bytes_per_token,
            max_cache_bytes=info.context * info.cache_bytes_per_token,
        )
        self.window = max(2, int(info.context * (1 - _DRAFT_SHARE)))
        self.speller = Speller(codec, lambda token: token < info.vocab_size)
        self.target_speller = Speller(
            target_codec, lambda token: token < vocab_size and _crosses(token, target_codec, codec)
        )
        self.index = PrefixIndex(codec, info.vocab_size)

    def open(self, context: Context, earlier: ForeignState | None = None) -> ForeignState:
        state = ForeignState(context, self, earlier)
        if context.marks:
            state.reader.mark()
        return state

    def propose(self, asks: Sequence[Ask[ForeignState]]) -> list[Answer]:
        """Each pass of the draft model serves all requests that need one."""
        works = [state.answer(paths, depth, width) for state, paths, depth, width in asks]
        answers: dict[_Work, Answer] = {}
        logits: dict[_Work, Floats] = {}
        while True:
            segments: dict[_Work, Segment] = {}
            for work in (work for work in works if work not in answers):
                try:
                    segments[work] = work.send(logits[work]) if logits else next(work)
                except StopIteration as done:
                    answers[work] = done.value
            if not segments:
                return [answers[work] for work in works]
            rows = self.model.forward(list(segments.values())).logits
            for work, segment in segments.items():
                count = len(segment.logit_rows)
                logits[work], rows = rows[:count], rows[count:]

    def describe(self) -> str:
        return f"{self.model.info.name} ({self.model.info.dtype}, another tokenizer)"


def _crosses(token: int, codec: Codec, other: Codec) -> bool:
    """Text does. A special token does only if the other tokenizer has it too."""
    return codec.is_text(token) or other.token_id(codec.token_text(token)) is not None


def _render_chat(codec: Codec, chat: Chat | None, window: int) -> str | None:
    """The recent turns in the draft's own template; None if it has none that takes them."""
    if chat is None or not codec.template_source:
        return None
    with suppress(ForerunError):
        template = template_of(codec)
        recent = chat._replace(messages=_recent_turns(chat.messages, _TOKEN_CHARS * window))
        return render_whole(template, recent, Fit(template.shows, GENERIC), {}).text
    return None


def _recent_turns(messages: Sequence[Message], characters: int) -> list[Message]:
    turns: list[Message] = []
    for message in reversed(messages[-_MAX_MESSAGES:]):
        if characters <= 0:
            break
        turns.insert(0, {"role": message["role"], "content": message["content"][-characters:]})
        characters -= len(message["content"])
    return turns
