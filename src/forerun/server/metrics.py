"""Prometheus metrics. Each application has a registry of its own."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.engine.results import Ending
from forerun.runtime import Runtime

# The histograms' buckets, for a reply's first token and for its later ones.
_FIRST_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_LATER_S = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self, runtime: Runtime) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="forerun", registry=registry)
        gauge = partial(Gauge, namespace="forerun", registry=registry)
        histogram = partial(Histogram, namespace="forerun", registry=registry)

        gauge("queue_length", "Replies waiting to start").set_function(lambda: runtime.num_waiting)
        gauge("running", "Replies in the batch").set_function(lambda: runtime.num_running)
        self.replies = counter("replies", "Replies by how they ended", ["outcome"])
        self.refusals = counter("refusals", "Requests refused before any work", ["status"])
        self.completion_tokens = counter("completion_tokens", "Tokens generated")
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token", buckets=_FIRST_S
        )
        self._per_token = histogram(
            "time_per_token_seconds", "A reply's mean time per later token", buckets=_LATER_S
        )
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens taken from a kept prefix")
        self._passes = counter("target_passes", "Target passes after each reply's first token")
        self._drafts = counter("drafts", "Target passes that scored at least one guess")
        self._drafted = counter("drafted_tokens", "Guesses scored")
        self._accepted = counter("accepted_tokens", "Guesses kept")
        self._drafted_at = counter("drafted_tokens_by_position", "Guesses scored", ["position"])
        self._accepted_at = counter("accepted_tokens_by_position", "Guesses kept", ["position"])

    def record(self, ending: Ending) -> None:
        """Count a finished reply."""
        stats, tally = ending.reply.stats, ending.tally
        self.replies.labels(ending.reply.finish_reason).inc()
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
