"""What `/metrics` tells Prometheus."""

from collections.abc import Collection, Iterator, Mapping
from http import HTTPStatus

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from halovae.integrations.server.request_log import Record
from halovae.integrations.server.service import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)


class Metrics(Collector):
    """Counts and times the requests to some routes, and reads the service's own figures when it is asked."""

    def __init__(self, service: Service, counted_routes: Collection[str]) -> None:
        self._service, self._counted_routes = service, counted_routes
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        self._requests = prometheus.Counter(
            "halovae_requests", "Requests that have ended", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "halovae_request_seconds", "The time of a good request", ["route"], buckets=_SECONDS, registry=registry
        )

    def count(self, record: Record) -> None:
        if record.route in self._counted_routes:
            self._requests.labels(record.route, record.status).inc()
            if record.status == str(HTTPStatus.OK.value):
                self._seconds.labels(record.route).observe(record.seconds)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, scheduler = self._service, self._service.scheduler
        yield GaugeMetricFamily("halovae_ready", "1 once the warm-up is over", int(service.is_ready))
        yield GaugeMetricFamily("halovae_queue_length", "Requests that are in the server", service.requests)
        yield GaugeMetricFamily("halovae_waiting_requests", "Requests that wait for the VAE", scheduler.waiting)
        yield CounterMetricFamily("halovae_bundle_changes", "Changes of the working bundle", service.bundles.changes)

        totals = {name: vae.counters for name, vae in service.bundles.vaes.items()}
        yield _by_bundle("halovae_vae_calls", "Calls into the VAE", {name: scheduler.calls[name] for name in totals})
        for metric, meaning, counter in (
            ("halovae_busy_seconds", "The time that the VAE has worked", "seconds"),
            ("halovae_decoded_frames", "Frames of pixels made", "frames_decoded"),
            ("halovae_encoded_frames", "Frames of latents made", "frames_encoded"),
        ):
            yield _by_bundle(metric, meaning, {name: getattr(total, counter) for name, total in totals.items()})


def _by_bundle(metric: str, meaning: str, values: Mapping[str, float]) -> Metric:
    """A lone bundle without a name has no label."""
    if "" in values:
        return CounterMetricFamily(metric, meaning, values[""])
    family = CounterMetricFamily(metric, meaning, labels=["bundle"])
    for name, value in values.items():
        family.add_metric([name], value)
    return family
