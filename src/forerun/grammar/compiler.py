"""From a grammar's source to a `Grammar`, within limits of time and memory."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection
from hashlib import sha256
from typing import TYPE_CHECKING

from forerun.errors import ForerunError
from forerun.grammar import trial
from forerun.grammar.constraint import Grammar, refusal, summary
from forerun.grammar.lexicon import index_vocabulary
from forerun.tokenizer.codec import Codec

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_TRIALS = 4  # at once
_REMEMBERED_TRIALS = 1024
_TOKEN_ID = re.compile(r"<\[\d+\]>")


class Compiler:
    """For one model. Safe to use from several threads."""

    def __init__(self, codec: Codec, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._codec = codec
        self._lock = threading.Lock()
        self._vocabularies: dict[tuple[int, ...], LLTokenizer] = {}  # by their EOS ids
        self._affordable: dict[bytes, None] = {}  # hashes of grammars that passed, oldest first
        self._trials = threading.Semaphore(MAX_TRIALS)

    def compile(
        self,
        source: str,
        eos_ids: Collection[int],
        *,
        field: str,
        unenforced: Collection[str] = (),
        trusted: bool = False,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> Grammar:
        """`field` is the option that it comes from. A `trusted` source holds no user's schema.

        `check_cancelled` stops the work by raising.
        """
        from llguidance import LLMatcher, LLParserLimits

        ends = tuple(sorted(token for token in eos_ids if token < self.vocab_size))
        if not ends:
            raise refusal(
                "needs an end-of-sequence token to end the reply, and this model has none; "
                "set eos_token_id in its generation_config.json",
                field,
            )
        if not trusted:
            self._try(source, field, check_cancelled)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary(ends, field), source, log_level=0, limits=limits)
        if matcher.is_error():
            cause = summary(matcher.get_error())
            raise refusal(f"has a schema that cannot be enforced: {cause}", field)
        # llguidance warns of what it skips when it is told to be lenient.
        skipped = (name for text in matcher.get_grammar_warnings() for name in _keywords(text))
        grammar = Grammar(matcher, self.vocab_size, ends, (*unenforced, *skipped), field)
        grammar.start().allowed(())  # a grammar with no first token fails here, not in the engine
        return grammar

    def _vocabulary(self, eos_ids: tuple[int, ...], field: str) -> LLTokenizer:
        with self._lock:  # indexing a vocabulary takes far longer than compiling a schema
            if eos_ids not in self._vocabularies:
                indexed = index_vocabulary(self._codec, self.vocab_size, eos_ids, field)
                self._vocabularies[eos_ids] = indexed
            return self._vocabularies[eos_ids]

    def _try(self, source: str, field: str, check_cancelled: Callable[[], None]) -> None:
        if (key := sha256(source.encode()).digest()) in self._affordable:
            return
        while not self._trials.acquire(timeout=trial.POLL_S):
            check_cancelled()
        try:
            # The child has a vocabulary of bytes, in which the model's ids would be an error.
            affordable = trial.compiles_within_limits(
                _TOKEN_ID.sub("<[1]>", source), check_cancelled
            )
        except OSError as error:
            raise ForerunError(
                f"The process that checks a schema could not run ({summary(str(error))}). Raise "
                "the limits on processes and open files, or mend the installation."
            ) from error
        finally:
            self._trials.release()
        if not affordable:
            raise refusal(
                f"has a schema that does not compile in {trial.MAX_CPU_S} s and "
                f"{trial.MAX_MIB} MiB; use fewer or simpler patterns",
                field,
            )
        with self._lock:
            self._affordable[key] = None
            if len(self._affordable) > _REMEMBERED_TRIALS:
                del self._affordable[next(iter(self._affordable))]


def _keywords(warning: str) -> list[str]:
    """Those that it names, or else its own words."""
    return re.findall(r'(?<=")[\w$]{1,40}(?=")|^oneOf', warning) or [summary(warning)]
