"""What /metrics reports. Labels are model names and statuses, never a client's own text."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from valuetree.decode.backends.runner import Runner
from valuetree.decode.engine.threads import SharedEngine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    """One server's figures, in a registry of their own."""

    def __init__(
        self, caches: Mapping[str, Runner], engine: SharedEngine, in_hand: Callable[[], int]
    ) -> None:
        self._caches = caches
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        seconds = partial(Histogram, labelnames=["model"], buckets=_SECONDS, registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        self.requests = counter("valuetree_requests", "499: the client left.", ["model", "status"])
        self.tokens = counter("valuetree_tokens", "Of prompts and completions.", ["model", "kind"])
        self.first_token_seconds = seconds("valuetree_first_token_seconds", "To the first chunk.")
        self.request_seconds = seconds("valuetree_request_seconds", "To the last token.")
        gauge("valuetree_requests_in_hand", "Requests running or waiting.").set_function(in_hand)
        gauge("valuetree_kv_bytes", "Held by searches.").set_function(lambda: engine.bytes_held)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """What the models have counted for themselves."""
        about = "Positions that each network has run, and so not those from the prompt cache."
        read = CounterMetricFamily("valuetree_positions_read", about, labels=["network", "kind"])
        for name, cache in self._caches.items():
            read.add_metric([name, "prompt"], cache.counters.prefill)
            read.add_metric([name, "completion"], cache.counters.generated)
        yield read
