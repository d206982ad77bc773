"""Plans each round, and learns from it."""

from collections.abc import Callable, Mapping, Sequence

from forerun.policy.costs import PassCosts, Seen
from forerun.policy.estimates import Estimates
from forerun.policy.plan import Plan
from forerun.policy.roster import Roster
from forerun.policy.rounds import Demand, DrafterTraits, Observation

_PLAIN_EVERY = 64  # rounds. The cost of not drafting has to stay known, and this loses about 1%
_FIRST_PLAIN = 3  # the round, counted from 0: the earliest whose timing is not a cold one
_TIMED_READING = 32  # tokens. Fewer take as long as reading the weights does
_LENGTH_WEIGHT = 0.25  # of the newest reply in the running mean, so that a new workload soon shows


class Policy:
    def __init__(
        self,
        drafters: Mapping[str, DrafterTraits],
        clock: Callable[[], float],
        *,
        trees: bool,
        costs: PassCosts | None = None,
    ) -> None:
        """`trees` is whether the target can verify a tree, and `costs` are the target's."""
        self._estimates = Estimates(drafters, costs or PassCosts())
        self._clock = clock
        self._trees = trees
        self._rounds = 0  # in which some request was decoding
        self._idle_seconds = dict.fromkeys(drafters, 0.0)  # since each drafter last guessed

    def plan(self, demands: Sequence[Demand], rows: int) -> Plan:
        """Decide a round. `rows` is what its pass holds without any guesses."""
        started = self._clock()
        decoding = [demand for demand in demands if demand.decoding]
        rests = self._rounds % _PLAIN_EVERY == _FIRST_PLAIN
        active = [d for d in decoding if d.unread and d.room > 1 and (d.gamma or not rests)]
        # Where all are still in prefill, what counts is what their decoding will cost.
        lengths = [demand.length for demand in decoding or demands]
        seen = Seen(sum(lengths), sum(lengths) / max(1, len(lengths)))
        estimates = self._estimates.after(seen)
        roster, requests = Roster(estimates, self._idle_seconds), max(1, len(decoding))
        stepper, forecast = roster.best_stepper(active, requests)
        return Plan(
            estimates=estimates,
            clock=self._clock,
            started=started,
            rows=rows,
            trees=self._trees,
            forecast=forecast,
            active=active,
            at_once=roster.at_once(active, forecast),
            stepper=stepper,
            stepped=[
                d for d in active if stepper and roster.repays(stepper, forecast, d, requests)
            ],
            probe=roster.probe(active),
            prefills={d: roster.prefills(d, len(demands)) for d in demands if not d.decoding},
        )

    def observe(self, observation: Observation) -> None:
        estimates = self._estimates
        for drafter, timing in observation.steps:
            estimates.steps[drafter].observe(*timing)
        for drafter, (rows, seconds, _) in observation.readings:
            if rows >= _TIMED_READING:  # it at most doubles, since one reading may have stalled
                last = estimates.reading_seconds[drafter]
                estimates.reading_seconds[drafter] = min(seconds / rows, 2 * last or seconds)
        for timing in observation.passes:
            for costs in (estimates.target, *estimates.steps.values()):
                costs.age()
            estimates.target.observe(*timing)
        for draft, emitted in observation.verified:
            for drafter, hit in draft.first_guess_outcomes(emitted):
                estimates.first_guesses.observe(drafter, hit)
            for kind, hit in draft.guess_outcomes(emitted):
                estimates.guesses.observe(kind, hit)
        for length in observation.reply_lengths:
            estimates.reply_length += _LENGTH_WEIGHT * (length - estimates.reply_length)
        if observation.verified:
            self._rounds += 1
            seconds = estimates.target(len(observation.verified))
            for name, idle in self._idle_seconds.items():
                self._idle_seconds[name] = 0.0 if name in observation.asked else idle + seconds
