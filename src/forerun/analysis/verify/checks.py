"""Whether drafting leaves a model's output unchanged: the requests to try, and the verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from forerun.analysis.verify.distribution import REPLY_TOKENS, Distribution, check_distribution
from forerun.analysis.verify.equality import Equality, check_equality
from forerun.analysis.verify.outcome import Verdict, judge
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.runtime import Runtime

DEFAULT_GAMMA = 4
MIN_SAMPLES, MAX_SAMPLES = 100, 1_000_000

_MAX_TOKENS = 48
_TOP_K = 4  # keeps unseeded replies to few enough prefixes that each is seen often

# One reply is open-ended; the other repeats its prompt, so that lookup has something to find.
_PROMPTS = (
    "Tell a short story about a ferry that left without its captain.",
    "Mend the spelling: The kettel is on the stove, the cups are on the tabel, and the tea is in "
    "the tin on the shelf.",
)
# Completed as it is. The next token is all but certain, so no samples are spread over the position
# that is never drafted, and the tokens after it are wide open.
_OPENING = "We saw all sorts of ships, all sorts of people and all sorts"


@dataclass(frozen=True, kw_only=True)
class Trials:
    """The requests of the three checks."""

    gamma: int
    greedy: list[Request]
    seeded: list[Request]
    unseeded: Request
    samples: int

    @property
    def steps(self) -> int:
        return len(self.greedy) + len(self.seeded) + self.samples


@dataclass(frozen=True, kw_only=True)
class Verification:
    greedy: Equality
    seeded: Equality
    unseeded: Distribution
    crowded_out: list[str]  # named drafters that the others left with no accepted guess

    @property
    def checks(self) -> dict[str, Equality | Distribution]:
        return {"greedy": self.greedy, "seeded": self.seeded, "unseeded": self.unseeded}

    @property
    def verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self.checks.values()}
        tested = "inconclusive" not in verdicts and not self.crowded_out
        return judge(failed="fail" in verdicts, tested=tested)


def check_arguments(options: Options, samples: int) -> None:
    """Refuse what can be refused before a model is loaded."""
    if not MIN_SAMPLES <= samples <= MAX_SAMPLES:
        raise ForerunError(
            f"--samples must be from {MIN_SAMPLES} to {MAX_SAMPLES:,}, not {samples}"
        )
    if options.temperature == 0:
        raise ForerunError(
            "--temperature is for the sampled checks and must be above 0; greedy is always checked"
        )


def prepare_trials(runtime: Runtime, prompt: str | None, options: Options, samples: int) -> Trials:
    """Each request has a fixed draft length, and so always drafts."""
    check_arguments(options, samples)
    gamma = runtime.settings.gamma if isinstance(runtime.settings.gamma, int) else DEFAULT_GAMMA
    seeded = replace(
        options,
        max_tokens=_MAX_TOKENS if options.max_tokens is None else options.max_tokens,
        temperature=1.0 if options.temperature is None else options.temperature,
        seed=options.seed or 0,
    )
    greedy = replace(seeded, temperature=0.0, seed=None)
    top_k = _TOP_K if options.top_k is None else options.top_k
    unseeded = replace(seeded, seed=None, max_tokens=REPLY_TOKENS, top_k=top_k)
    if prompt is None:
        unseeded = replace(unseeded, raw=True, system=None, template_args=None)

    def prepare(text: str, options: Options) -> Request:
        return replace(runtime.prepare(text, options), gamma=gamma)

    sampled = prepare(_OPENING if prompt is None else prompt, unseeded)
    if sampled.max_tokens < REPLY_TOKENS:
        raise ForerunError(
            f"the context must hold {REPLY_TOKENS} tokens after the prompt; "
            "give a shorter prompt or a larger --context"
        )
    prompts: tuple[str, ...] = _PROMPTS if prompt is None else (prompt,)
    if not (gamma and runtime.drafters):  # no run could be conclusive
        prompts, samples = (), 0
    return Trials(
        gamma=gamma,
        greedy=[prepare(text, greedy) for text in prompts],
        seeded=[prepare(text, seeded) for text in prompts],
        unseeded=sampled,
        samples=samples,
    )


def verify(
    runtime: Runtime, trials: Trials, step: Callable[[], None] = lambda: None
) -> Verification:
    """Run the checks, calling `step` after each of the trials' steps."""
    greedy = check_equality(runtime, trials.greedy, step)
    seeded = check_equality(runtime, trials.seeded, step)
    unseeded = check_distribution(runtime, trials.unseeded, trials.samples, step)
    # Combined drafters compete for each round, and a refused token does not say whose it was.
    combined = len(runtime.drafters) > 1 and len(runtime.settings.drafts) > 1
    seen = {name for check in (greedy, seeded, unseeded) for name in check.drafting.accepted_from}
    unseen = [drafter.name for drafter in runtime.drafters if combined and drafter.name not in seen]
    return Verification(greedy=greedy, seeded=seeded, unseeded=unseeded, crowded_out=unseen)
