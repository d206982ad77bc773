"""From a grammar's source to a `Grammar`, within limits of time and memory."""

import re
from collections.abc import Callable, Collection

from forerun.errors import ForerunError
from forerun.grammar import trial
from forerun.grammar.constraint import Grammar, refusal, summary
from forerun.grammar.lexicon import Lexicon

_TOKEN_ID = re.compile(r"<\[\d+\]>")


class Compiler:
    """For one request. `check_cancelled` stops its work by raising."""

    def __init__(
        self, lexicon: Lexicon, eos_ids: Collection[int], check_cancelled: Callable[[], None]
    ) -> None:
        self.lexicon = lexicon
        self.eos_ids = tuple(token for token in eos_ids if token < lexicon.vocab_size)
        self._check_cancelled = check_cancelled

    def compile(
        self, source: str, field: str, unenforced: Collection[str], *, trusted: bool
    ) -> Grammar:
        """`field` is the option that it comes from. A `trusted` source holds no user's schema."""
        from llguidance import LLMatcher, LLParserLimits

        lexicon, ends = self.lexicon, tuple(sorted(self.eos_ids))
        if not ends:
            raise refusal(
                "needs an end-of-sequence token to end the reply, and this model has none; "
                "set eos_token_id in its generation_config.json",
                field,
            )
        if not lexicon.codec.spells_bytes:
            raise refusal(
                "needs a byte-level or byte-fallback tokenizer, and this model has another", field
            )
        if not trusted:
            self._try(source, field)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(lexicon.indexed(ends), source, log_level=0, limits=limits)
        if matcher.is_error():
            cause = summary(matcher.get_error())
            raise refusal(f"has a schema that cannot be enforced: {cause}", field)
        # llguidance warns of what it skips when it is told to be lenient.
        skipped = (name for text in matcher.get_grammar_warnings() for name in _keywords(text))
        grammar = Grammar(matcher, lexicon.vocab_size, ends, (*unenforced, *skipped), field)
        grammar.start().allowed(())  # a grammar with no first token fails here, not in the engine
        return grammar

    def _try(self, source: str, field: str) -> None:
        # The child has a vocabulary of bytes, in which the model's ids would be an error.
        source = _TOKEN_ID.sub("<[1]>", source)
        try:
            affordable = trial.compiles_within_limits(source, self._check_cancelled)
        except OSError as error:
            raise ForerunError(
                f"The process that checks a schema could not run ({summary(str(error))}). Raise "
                "the limits on processes and open files, or mend the installation."
            ) from error
        if not affordable:
            raise refusal(
                f"has a schema that does not compile in {trial.MAX_CPU_S} s and "
                f"{trial.MAX_MIB} MiB; use fewer or simpler patterns",
                field,
            )


def _keywords(warning: str) -> list[str]:
    """Those that it names, or else its own words."""
    return re.findall(r'(?<=")[\w$]{1,40}(?=")|^oneOf', warning) or [summary(warning)]
