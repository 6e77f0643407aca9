"""What /metrics reports. Labels are model names and statuses, never a client's own text."""

from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from valuetree.decode.engine.threads import SharedEngine
from valuetree.serve.models import ServedModels

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    """One server's figures, in a registry of their own."""

    def __init__(
        self, models: ServedModels, engine: SharedEngine, in_hand: Callable[[], int]
    ) -> None:
        self._caches = {
            name: cache
            for model in models.by_name.values()
            for name, cache in model.settings.roles.caches.items()
        }
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "valuetree_requests",
            "Requests for completions, by their status. 499 is a client that left.",
            ["model", "status"],
            registry=self.registry,
        )
        self.tokens = Counter(
            "valuetree_tokens",
            "Tokens of prompts and of completions.",
            ["model", "kind"],
            registry=self.registry,
        )
        self.first_token_seconds = self._histogram("first_token", "Until a stream's first chunk.")
        self.request_seconds = self._histogram("request", "Until a request's last token.")
        gauge = partial(Gauge, registry=self.registry)
        gauge("valuetree_requests_in_hand", "Requests running or waiting.").set_function(in_hand)
        held = gauge("valuetree_kv_bytes", "Held by running searches.")
        held.set_function(lambda: engine.bytes_held)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """What the models have counted for themselves."""
        read = CounterMetricFamily(
            "valuetree_positions_read",
            "Positions that each network has run. Those from the prompt cache are not among them.",
            labels=["network", "kind"],
        )
        for name, cache in self._caches.items():
            read.add_metric([name, "prompt"], cache.counters.prefill)
            read.add_metric([name, "completion"], cache.counters.generated)
        yield read

    def _histogram(self, name: str, description: str) -> Histogram:
        full_name = f"valuetree_{name}_seconds"
        return Histogram(
            full_name, description, ["model"], registry=self.registry, buckets=_SECONDS
        )
