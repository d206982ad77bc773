"""Which drafters work in a round, and for which requests."""

from collections.abc import Mapping, Sequence

from forerun.policy.estimates import Estimates, Forecast
from forerun.policy.rounds import Demand

_NEGLIGIBLE = 0.01  # of a pass: a drafter this cheap is always asked
_PROBE_SHARE = 0.01  # of the time goes to each idle drafter, to see whether it would pay again
_SHORTEST_DRAFTED = 3  # tokens of a reply. Its first is never drafted, and its last need not be


class Roster:
    def __init__(self, estimates: Estimates, idle: Mapping[str, float]) -> None:
        """`idle` has the seconds since each drafter last guessed."""
        self._estimates = estimates
        self._idle = idle

    def _able(self, demands: Sequence[Demand], *, stepwise: bool) -> dict[str, list[Demand]]:
        """The drafters of one sort that can guess for some of these requests, and for which."""
        return {
            name: served
            for name, traits in self._estimates.drafters.items()
            if traits.stepwise == stepwise and (served := [d for d in demands if name in d.unread])
        }

    def best_stepper(self, demands: Sequence[Demand], requests: int) -> tuple[str | None, Forecast]:
        """One stepwise drafter works in a round, since a position takes only one drawn guess."""
        names, estimates = self._able(demands, stepwise=True), self._estimates
        forecasts = [(name, estimates.forecast(name, requests)) for name in names]
        return max(forecasts, key=lambda pair: pair[1], default=(None, estimates.plain(requests)))

    def repays(self, drafter: str, forecast: Forecast, demand: Demand, requests: int) -> bool:
        """Whether the rest of a reply should repay a drafter's catching up with it."""
        estimates = self._estimates
        if drafter not in demand.unread:
            return False
        saving = self._to_come(demand) * (1 / estimates.plain(requests).rate - 1 / forecast.rate)
        cost = estimates.prefill_seconds(drafter, demand.unread[drafter])
        return bool(demand.gamma) or saving > cost

    def at_once(self, active: Sequence[Demand], forecast: Forecast) -> dict[str, list[Demand]]:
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

    def probe(self, active: Sequence[Demand]) -> tuple[str, Demand] | None:
        """A drafter that has earned a try, and the request that it has least to catch up with."""
        for name, served in self._able([d for d in active if not d.gamma], stepwise=True).items():
            demand = min(served, key=lambda demand: demand.unread[name])
            if self._is_due(name, demand.unread[name]):
                return name, demand
        return None

    def _is_due(self, drafter: str, unread: int) -> bool:
        cost = self._estimates.step_seconds(drafter, 1 + unread)
        return _PROBE_SHARE * self._idle[drafter] >= cost

    def prefills(self, demand: Demand, requests: int) -> list[str]:
        """The drafters that will be used, and so should keep up with the target's prefill."""
        if demand.room < _SHORTEST_DRAFTED:
            return []
        estimates = self._estimates
        names = [
            name
            for name in self._able([demand], stepwise=False)
            if estimates.drafters[name].prefill_share is None
            or self.repays(name, estimates.forecast(name, requests), demand, requests)
        ]
        stepper, forecast = self.best_stepper([demand], requests)
        if stepper and self.repays(stepper, forecast, demand, requests):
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
