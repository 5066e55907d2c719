"""The daemon's Prometheus metrics. No label holds anything that a client chose."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from tercel.daemon._http import Data
from tercel.messages import Usage

_PREFIX = "hawk_daemon_"
_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """`gauges` gives each one's name, with its meaning and what reads it."""

    def __init__(self, gauges: Mapping[str, tuple[str, Callable[[], float]]]) -> None:
        self._registry = registry = CollectorRegistry()
        for name, (meaning, read) in gauges.items():
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        self._requests = counter("requests", "Requests answered.", "route", "status")
        self._turns = counter("turns", "Runs of the agent, by how they ended.", "status")
        self._tokens = counter("tokens", "Tokens that the model read and wrote.", "direction")
        self._calls = counter("tool_calls", "Calls of tools, by their error's code.", "outcome")
        self._seconds = Histogram(
            f"{_PREFIX}request_seconds",
            "Time from a request to the end of its reply.",
            ["route"],
            buckets=_BUCKETS,
            registry=registry,
        )

    def request(self, route: str, status: int | None, seconds: float) -> None:
        self._requests.labels(route, status or "none").inc()
        self._seconds.labels(route).observe(seconds)

    def turn(self, status: str, usage: Usage, calls: list[Data]) -> None:
        self._turns.labels(status).inc()
        self._tokens.labels("in").inc(usage.prompt_tokens)
        self._tokens.labels("out").inc(usage.completion_tokens)
        for call in calls:
            self._calls.labels(call["error"]["code"] if call["error"] else "ok").inc()

    def as_text(self) -> bytes:
        return generate_latest(self._registry)

    def as_json(self) -> dict[str, float]:
        """Each sample, under the name and the labels that it has in the text."""
        lines = (line for line in self.as_text().decode().splitlines() if not line.startswith("#"))
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}
