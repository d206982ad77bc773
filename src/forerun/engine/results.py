"""What a caller gets back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from forerun.arrays import Floats

FinishReason = Literal["stop", "length"]

# A token's origin is the name of the drafter whose guess was accepted, or one of these.
PLAIN = "plain"  # nothing was drafted
CORRECTED = "corrected"  # the target's token in place of a refused guess
BONUS = "bonus"  # the target's token after a draft was kept to its end


@dataclass(frozen=True, kw_only=True, slots=True)  # a server may hold millions
class TokenLogprob:
    """A token's log-probability under the unprocessed logits."""

    token_id: int
    text: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this position, best first


@dataclass(frozen=True, kw_only=True)
class Stats:
    """How a reply was made. `target_passes` and `decode_s` count from the first token on."""

    prompt_tokens: int
    completion_tokens: int
    target_passes: int
    drafted: int
    accepted: int
    first_token_s: float
    decode_s: float
    cached_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    token_ids: list[int]  # ends with the EOS id when one ended the reply
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of a streamed reply. The last one also has the whole `reply`."""

    text: str
    token_ids: list[int]
    reply: Reply | None = None


@dataclass
class Tally:
    """The drafting of one reply in detail, for metrics and benchmarks. Positions count from 0."""

    drafts: int = 0  # passes that scored at least one guess
    drafted_at: Counter[int] = field(default_factory=Counter)  # guesses scored
    tested_at: Counter[int] = field(default_factory=Counter)  # passes that reached a guess there
    accepted_at: Counter[int] = field(default_factory=Counter)
    origins: Counter[str] = field(default_factory=Counter)
    draft_steps: int = 0  # passes of a draft model
    draft_s: float = 0.0  # all drafting after the first token
    target_s: float = 0.0  # target passes after the first token


@dataclass(frozen=True, kw_only=True)
class Token:
    id: int
    text: str  # what this token released; empty while text is held back
    origin: str
    logprob: TokenLogprob | None = None


@dataclass(frozen=True, kw_only=True)
class Event:
    """The tokens that one pass added to a reply. The last event has `reply` and `tally`."""

    tokens: list[Token]
    reply: Reply | None = None
    tally: Tally | None = None
    # If asked for: the target's state from which each token was picked, (tokens, hidden_size).
    hidden_states: Floats | None = None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)
