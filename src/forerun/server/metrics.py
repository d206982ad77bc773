"""Prometheus metrics. Each application has a registry of its own."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.engine.results import Stats, Tally
from forerun.runtime import Runtime

_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self, runtime: Runtime) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"forerun_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"forerun_{name}", meaning, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"forerun_{name}", meaning, buckets=buckets, registry=registry)

        gauge("queue_length", "Replies waiting to start").set_function(lambda: runtime.num_waiting)
        gauge("running", "Replies in the batch").set_function(lambda: runtime.num_running)
        self.replies = counter("replies", "Replies by how they ended", "outcome")
        self.refusals = counter("refusals", "Requests refused before any work", "status")
        self.completion_tokens = counter("completion_tokens", "Tokens generated")
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token", _FIRST_TOKEN_BUCKETS
        )
        self._per_token = histogram(
            "time_per_token_seconds", "A reply's mean time per later token", _TOKEN_BUCKETS
        )
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens taken from a kept prefix")
        self._passes = counter("target_passes", "Target passes after each reply's first token")
        self._drafts = counter("drafts", "Target passes that scored at least one guess")
        self._drafted = counter("drafted_tokens", "Guesses scored")
        self._accepted = counter("accepted_tokens", "Guesses kept")
        self._drafted_at = counter("drafted_tokens_by_position", "Guesses scored", "position")
        self._accepted_at = counter("accepted_tokens_by_position", "Guesses kept", "position")

    def record(self, stats: Stats, tally: Tally) -> None:
        """Count a finished reply."""
        self._prompt_tokens.inc(stats.prompt_tokens)
        self._cached_tokens.inc(stats.cached_tokens)
        self._passes.inc(stats.target_passes)
        self._drafts.inc(tally.drafts)
        self._drafted.inc(stats.drafted)
        self._accepted.inc(stats.accepted)
        for position, count in tally.drafted_at.items():
            self._drafted_at.labels(position).inc(count)
            self._accepted_at.labels(position).inc(tally.accepted_at[position])
        if stats.completion_tokens > 1:
            self._per_token.observe(stats.decode_s / (stats.completion_tokens - 1))
