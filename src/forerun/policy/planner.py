"""Which drafters work in a round, and for which requests."""

from collections.abc import Callable, Mapping, Sequence

from forerun.policy.costs import Reads
from forerun.policy.estimates import Estimates, Forecast
from forerun.policy.plan import Plan
from forerun.policy.rounds import Demand, DrafterTraits, Observation

_NEGLIGIBLE = 0.01  # of a pass: a drafter this cheap is always asked
_PROBE_SHARE = 0.01  # of the time goes to each idle drafter, to see whether it would pay again
_PLAIN_EVERY = 64  # rounds. The cost of not drafting has to stay known, and this loses about 1%
_FIRST_PLAIN = 3  # the round, counted from 0: the earliest whose timing is not a cold one
_SHORTEST_DRAFTED = 3  # tokens of a reply. Its first is never drafted, and its last need not be
_TIMED_READING = 32  # tokens. Fewer take as long as reading the weights does
_LENGTH_WEIGHT = 0.25  # of the newest reply in the running mean, so that a new workload soon shows


class Policy:
    def __init__(
        self,
        drafters: Mapping[str, DrafterTraits],
        clock: Callable[[], float],
        *,
        trees: bool,
        reads: Reads | None = None,
    ) -> None:
        """`trees` is whether the target can verify a tree, and not only a chain."""
        self._estimates = Estimates(drafters, reads)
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
        requests = max(1, len(decoding))
        stepper, forecast = self._best_stepper(active, requests)
        return Plan(
            estimates=self._estimates,
            clock=self._clock,
            started=started,
            rows=rows,
            trees=self._trees,
            forecast=forecast,
            active=active,
            at_once=self._at_once(active, forecast),
            stepper=stepper,
            stepped=[d for d in active if stepper and self._repays(stepper, forecast, d, requests)],
            probe=self._probe(active),
            prefills={d: self._prefills(d, len(demands)) for d in demands if not d.decoding},
        )

    def observe(self, observation: Observation) -> None:
        estimates = self._estimates
        for drafter, timing in observation.steps:
            estimates.steps[drafter].observe(*timing)
        for drafter, (rows, seconds) in observation.readings:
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

    def _able(self, demands: Sequence[Demand], *, stepwise: bool) -> dict[str, list[Demand]]:
        """The drafters of one sort that can guess for some of these requests, and for which."""
        return {
            name: served
            for name, traits in self._estimates.drafters.items()
            if traits.stepwise == stepwise and (served := [d for d in demands if name in d.unread])
        }

    def _best_stepper(
        self, demands: Sequence[Demand], requests: int
    ) -> tuple[str | None, Forecast]:
        """One stepwise drafter works in a round, since a position takes only one drawn guess."""
        names, estimates = self._able(demands, stepwise=True), self._estimates
        forecasts = [(name, estimates.forecast(name, requests)) for name in names]
        return max(forecasts, key=lambda pair: pair[1], default=(None, estimates.plain(requests)))

    def _repays(self, drafter: str, forecast: Forecast, demand: Demand, requests: int) -> bool:
        """Whether the rest of a reply should repay a drafter's catching up with it."""
        estimates = self._estimates
        if drafter not in demand.unread:
            return False
        saving = self._to_come(demand) * (1 / estimates.plain(requests).rate - 1 / forecast.rate)
        cost = estimates.prefill_seconds(drafter, demand.unread[drafter])
        return bool(demand.gamma) or saving > cost

    def _at_once(self, active: Sequence[Demand], forecast: Forecast) -> dict[str, list[Demand]]:
        estimates, asks = self._estimates, {}
        for name, served in self._able(active, stepwise=False).items():
            cost = estimates.step_seconds(name, len(served))
            pays = (
                cost < _NEGLIGIBLE * estimates.target(len(served))
                or len(served) * estimates.acceptance(name) > forecast.rate * cost
                or self._is_due(name, 0)
            )
            asks[name] = [demand for demand in served if pays or demand.gamma]
        return asks

    def _probe(self, active: Sequence[Demand]) -> tuple[str, Demand] | None:
        """A drafter that has earned a try, and the request that it has least to catch up with."""
        for name, served in self._able([d for d in active if not d.gamma], stepwise=True).items():
            demand = min(served, key=lambda demand: demand.unread[name])
            if self._is_due(name, demand.unread[name]):
                return name, demand
        return None

    def _is_due(self, drafter: str, unread: int) -> bool:
        cost = self._estimates.step_seconds(drafter, 1 + unread)
        return _PROBE_SHARE * self._idle_seconds[drafter] >= cost

    def _prefills(self, demand: Demand, requests: int) -> list[str]:
        """The drafters that will be used, and so should keep up with the target's prefill."""
        if demand.room < _SHORTEST_DRAFTED:
            return []
        estimates = self._estimates
        names = [
            name
            for name in self._able([demand], stepwise=False)
            if estimates.drafters[name].prefill_share is None
            or self._repays(name, estimates.forecast(name, requests), demand, requests)
        ]
        stepper, forecast = self._best_stepper([demand], requests)
        if stepper and self._repays(stepper, forecast, demand, requests):
            names.append(stepper)
        # Taps that are passed over are lost, and the cache before them too. So even an idle drafter
        # reads them if that takes no more of the reply's time than trying it does.
        spare = _PROBE_SHARE * self._to_come(demand) * estimates.target(1)
        return names + [
            name
            for name, unread in demand.unread.items()
            if estimates.drafters[name].prefill_share is not None
            and estimates.prefill_seconds(name, unread) <= spare
        ]

    def _to_come(self, demand: Demand) -> float:
        """The tokens that the rest of a reply is likely to have."""
        return min(demand.room - 1, max(self._estimates.reply_length, demand.written))
