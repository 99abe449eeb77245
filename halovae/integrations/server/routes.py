"""The server's routes, who may use them, and what `/metrics` tells Prometheus."""

import math
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict
from fractions import Fraction
from http import HTTPStatus
from typing import Annotated, Any

import prometheus_client as prometheus
from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBasicCredentials, HTTPBearer
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halovae._util.version import __version__
from halovae.bundle.dtypes import dtype_name
from halovae.bundle.traits import PartName
from halovae.errors import HalovaeError, InputError
from halovae.integrations.server.calls import DecodeCall, DecodeQuery, EncodeCall, EncodeQuery, RemoteCall
from halovae.integrations.server.limits import error_response
from halovae.integrations.server.service import Service


def make_app(service: Service, token: str | None, fps: Fraction) -> FastAPI:
    """Makes the routes. With a `token`, every route but `/health` needs it."""
    vae, registry = service.vae, prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    registry.register(_ServiceCollector(service))
    guarded = APIRouter(dependencies=[] if token is None else [Depends(_TokenCheck(token))])

    def check_has(part: PartName) -> None:
        if part not in vae.info.parts:
            raise InputError(f"this server's bundle has no {part}")

    @guarded.post("/decode")
    async def decode(query: Annotated[DecodeQuery, Query()], accept: Annotated[str, Header()] = "") -> Response:
        check_has("decoder")
        return _CallResponse(service, DecodeCall(vae, service.limits, query, accept, fps))

    @guarded.post("/encode")
    async def encode(query: Annotated[EncodeQuery, Query()]) -> Response:
        check_has("encoder")
        return _CallResponse(service, EncodeCall(vae, service.limits, query))

    @guarded.get("/info")
    async def info() -> dict[str, Any]:
        keys = ("family", "title", "parts", "latent_channels", "stride", "time_stride", "min_side", "checkpoint")
        return {
            "halovae": __version__,
            **{key: getattr(vae.info, key) for key in keys},
            "dtype": dtype_name(vae.dtype),
            "encoder_dtype": dtype_name(vae.encoder_dtype),
            "backend": vae.backend,
            "device": str(vae.device),
            "ranks": vae.ranks,
            "strategy": vae.strategy,
            "limits": asdict(service.limits),
        }

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.check_ready()
        return {"status": "ready"}

    app.include_router(guarded)
    app.add_middleware(_CountRequests, registry=registry)
    for kind in (HalovaeError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


class _CallResponse(Response):
    """Reads the request's body too, so that one block holds the request's place in the queue from start to end."""

    def __init__(self, service: Service, call: RemoteCall) -> None:
        super().__init__()
        self._service, self._call = service, call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.serve(self._call, Request(scope, receive), send)


class _TokenCheck:
    """Refuses a request without the token. diffusers' client sets no headers, so it may be the URL's password."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def __call__(
        self,
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
        basic: Annotated[HTTPBasicCredentials | None, Depends(HTTPBasic(auto_error=False))],
    ) -> None:
        given = ""
        if bearer is not None:
            given = bearer.credentials
        elif basic is not None:
            given = basic.password
        if not secrets.compare_digest(given.encode(), self._token):
            message = "this server needs its token, as `Authorization: Bearer TOKEN` or as the URL's password"
            raise HTTPException(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = InputError(f"the parameter {first['loc'][1]} is not valid: {first['msg']}")
    return error_response(error)


# Metrics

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


class _CountRequests:
    """Middleware that counts and times requests. An answer that was not sent to its end has the status "incomplete"."""

    def __init__(self, app: ASGIApp, registry: prometheus.CollectorRegistry) -> None:
        self._app = app
        self._requests = prometheus.Counter(
            "halovae_requests", "Requests that have ended", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "halovae_request_seconds", "The time of a good request", ["route"], buckets=_SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in _COUNTED_ROUTES:
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), 0
        bytes_left = math.inf  # a client that knows the length may hang up as soon as it has that much

        async def noting(message: Message) -> None:
            nonlocal status, bytes_left
            await send(message)
            if message["type"] == "http.response.start":
                status = int(message["status"])
                bytes_left = float(dict(message["headers"]).get(b"content-length", math.inf))
            else:
                bytes_left = bytes_left - len(message["body"]) if message.get("more_body") else 0

        try:
            await self._app(scope, receive, noting)
        finally:
            self._requests.labels(scope["path"], str(status) if bytes_left == 0 else "incomplete").inc()
            if bytes_left == 0 and status == HTTPStatus.OK:
                self._seconds.labels(scope["path"]).observe(time.perf_counter() - started)
