"""What a round with the trained drafter costs on this machine."""

from collections.abc import Iterable
from itertools import islice
from statistics import median

from forerun.analysis.bench.race import Case, race
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.training.replies import Example

_PROMPTS, _TOKENS = 4, 32
_SHORTEST = 4  # tokens of a reply. The first is not timed, and the last is not drafted


def round_cost(settings: Settings, examples: Iterable[Example]) -> float | None:
    """The time of a round at `settings.gamma`, in plain passes: drafting, checking and all else."""
    long_enough = (example for example in examples if len(example.reply) >= _SHORTEST)
    if not (timed := list(islice(long_enough, _PROMPTS))):
        return None
    with load_runtime(settings) as runtime:
        cases = []
        for number, example in enumerate(timed, 1):
            options = Options(max_tokens=min(_TOKENS, len(example.reply)), temperature=0)
            cases.append(Case(number, "", runtime.prepare(example.prompt.tolist(), options)))
        plain, drafted = race(runtime, cases, [0, int(settings.gamma)]).values()
    pairs = ((a.reply.stats, b.reply.stats) for a, b in zip(plain, drafted, strict=True))
    costs = [
        (with_draft.decode_s / with_draft.target_passes) / (alone.decode_s / alone.target_passes)
        for alone, with_draft in pairs
        if alone.target_passes
    ]
    return median(costs) if costs else None
