"""What `/metrics` tells Prometheus."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halovae.integrations.server.service import Service

_COUNTED_ROUTES = ("/decode", "/encode")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)


class _ServiceCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, counters = self._service, self._service.vae.counters
        yield GaugeMetricFamily("halovae_ready", "1 once the warm-up is over", int(service.is_ready))
        yield GaugeMetricFamily("halovae_queue_length", "Requests that are in the server", service.requests)
        yield CounterMetricFamily("halovae_busy_seconds", "The time that the VAE has worked", counters.seconds)
        yield CounterMetricFamily("halovae_decoded_frames", "Frames of pixels made", counters.frames_decoded)
        yield CounterMetricFamily("halovae_encoded_frames", "Frames of latents made", counters.frames_encoded)


def new_registry(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_ServiceCollector(service))
    return registry


@dataclass
class _SentAnswer:
    status: int = 0
    bytes_left: float = math.inf  # a client that knows the length may hang up as soon as it has that much

    def note(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = int(message["status"])
            self.bytes_left = float(dict(message["headers"]).get(b"content-length", math.inf))
        else:
            self.bytes_left = self.bytes_left - len(message["body"]) if message.get("more_body") else 0

    @property
    def is_complete(self) -> bool:
        return self.bytes_left == 0


class CountRequests:
    """Middleware. An answer that was not sent to its end has the status "incomplete"."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter("halovae_requests", "Requests that have ended", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "halovae_request_seconds", "The time of a good request", ["route"], buckets=_SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in _COUNTED_ROUTES:
            await self._app(scope, receive, send)
            return
        started, sent = time.perf_counter(), _SentAnswer()

        async def noting(message: Message) -> None:
            await send(message)
            sent.note(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            self._requests.labels(scope["path"], str(sent.status) if sent.is_complete else "incomplete").inc()
            if sent.is_complete and sent.status == HTTPStatus.OK:
                self._seconds.labels(scope["path"]).observe(time.perf_counter() - started)
