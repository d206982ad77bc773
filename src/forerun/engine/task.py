"""What the engine runs: token ids, how to sample what follows them, and where that goes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

from forerun.grammar.constraint import Constraint
from forerun.parts import PartStream
from forerun.sampling.params import Rules, SamplingParams
from forerun.tokenizer.codec import Codec


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """It holds no state, so it can be submitted many times."""

    prompt_ids: tuple[int, ...]
    max_tokens: int  # 0 only reads the prompt
    sampling: SamplingParams
    eos_ids: frozenset[int]
    logprobs: int | None = None
    prediction_ids: tuple[int, ...] = ()
    grammar: Constraint | None = None
    rules: Rules | None = None
    source: object = None  # what the prompt was made from, which only drafters look into
    message_ends: tuple[int, ...] = ()  # the lengths of the prompt at which one has just ended
    by_user: tuple[bool, ...] = ()  # for each message of a chat, whether the user wrote it
    choice: int = 0  # which of several replies to one seeded prompt this is
    gamma: int | None = None  # a fixed draft length in place of the engine's; 0 decodes plainly
    scores_prompt: bool = False  # whether `logprobs` applies to the prompt's tokens too
    cold: bool = False  # it reuses no prefix, and drafts from no earlier reply
    scope: Hashable = None  # it shares prefixes only with tasks that have the same

    @abstractmethod
    def open_stream(self, codec: Codec) -> PartStream:
        """What turns the tokens of one reply into its text and parts."""
