"""The server's routes, and who may use them."""

import secrets
from fractions import Fraction
from http import HTTPStatus
from typing import Annotated, Any

import prometheus_client as prometheus
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBasicCredentials, HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from halovae._util.version import __version__
from halovae.bundle.dtypes import dtype_name
from halovae.bundle.traits import PartName
from halovae.errors import HalovaeError, InputError
from halovae.integrations.server import schema
from halovae.integrations.server.calls import RemoteCall
from halovae.integrations.server.decode_call import DecodeCall, DecodeQuery
from halovae.integrations.server.encode_call import EncodeCall, EncodeQuery
from halovae.integrations.server.limits import error_response
from halovae.integrations.server.metrics import Metrics
from halovae.integrations.server.request_log import RecordRequests, record_of
from halovae.integrations.server.service import Service

_BEARER = HTTPBearer(auto_error=False, description="The server's token.")
_BASIC = HTTPBasic(auto_error=False, description="Any user, with the server's token as the password.")


def make_app(service: Service, token: str | None, fps: Fraction) -> ASGIApp:
    """Makes the routes. With a `token`, all but the two probes need it.

    There are no pages for browsing the schema, since FastAPI's load their scripts from other hosts.
    """
    app = FastAPI(title="halovae", version=__version__, openapi_url=None)
    guarded, names = APIRouter(), list(service.bundles.vaes)
    if token is not None:
        guarded = APIRouter(
            dependencies=[Depends(_TokenCheck(token))], responses=schema.errors(HTTPStatus.UNAUTHORIZED)
        )
    for name in filter(None, names):
        _add_bundle(guarded, f"/{name}", service, name, fps)
    if len(names) == 1:
        _add_bundle(guarded, "", service, names[0], fps)
    else:

        @guarded.get("/info", summary="Describe the bundles")
        async def info() -> schema.ServerInfo:
            bundles = {name: _info_of(service, name) for name in names}
            return schema.ServerInfo(halovae=__version__, bundles=bundles, limits=service.limits)

    @guarded.get("/metrics", summary="Figures for Prometheus", response_class=PlainTextResponse)
    async def figures() -> Response:
        return Response(metrics.text(), media_type=prometheus.CONTENT_TYPE_LATEST)

    @guarded.get("/openapi.json", summary="This schema")
    async def openapi() -> dict[str, Any]:
        return description

    @app.head("/live", include_in_schema=False)  # some probes ask so, such as `wget --spider`
    @app.get("/live", summary="Liveness: the server answers, even while it warms up or works")
    async def live() -> schema.Status:
        return schema.Status(status="live")

    unready = schema.errors(HTTPStatus.SERVICE_UNAVAILABLE)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="Readiness: the warm-up is over", responses=unready)
    async def health() -> schema.Status:
        service.check_ready()
        return schema.Status(status="ready")

    app.include_router(guarded)
    for kind in (HalovaeError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    description = schema.with_request_ids(app.openapi())
    routes = description["paths"]
    metrics = Metrics(service, counted_routes=[route for route, methods in routes.items() if "post" in methods])
    return RecordRequests(app, routes, token, metrics.count)


def _add_bundle(router: APIRouter, prefix: str, service: Service, name: str, fps: Fraction) -> None:
    vae = service.bundles.vaes[name]

    def check_has(part: PartName) -> None:
        if part not in vae.info.parts:
            raise InputError(f"this bundle has no {part}")

    async def decode(query: Annotated[DecodeQuery, Query()], request: Request) -> Response:
        check_has("decoder")
        accept = request.headers.get("Accept", "")
        return _CallResponse(service, name, DecodeCall(vae, service.limits, query, accept, fps))

    async def encode(query: Annotated[EncodeQuery, Query()]) -> Response:
        check_has("encoder")
        return _CallResponse(service, name, EncodeCall(vae, service.limits, query))

    async def info() -> schema.BundleInfo:
        return _info_of(service, name)

    def add(method: str, path: str, endpoint: Any, summary: str, **options: Any) -> None:
        """FastAPI's own id for an operation would be the same for the names a.b and a-b."""
        route = prefix + path
        router.add_api_route(route, endpoint, methods=[method], summary=summary, operation_id=route, **options)

    for path in ["/decode", "/", ""] if prefix else ["/decode", "/"]:  # the public endpoints decode at their root
        add("POST", path, decode, "Decode latents", response_class=Response, **schema.DECODE)
    add("POST", "/encode", encode, "Encode a tensor, a picture or an MP4", response_class=Response, **schema.ENCODE)
    add("GET", "/info", info, "Describe the bundle")


def _info_of(service: Service, name: str) -> schema.BundleInfo:
    vae = service.bundles.vaes[name]
    keys = ("family", "title", "parts", "latent_channels", "stride", "time_stride", "min_side", "checkpoint")
    return schema.BundleInfo(
        halovae=__version__,
        **{key: getattr(vae.info, key) for key in keys},
        dtype=dtype_name(vae.dtype),
        encoder_dtype=dtype_name(vae.encoder_dtype),
        backend=vae.backend,
        device=str(vae.device),
        ranks=vae.ranks,
        strategy=vae.strategy,
        limits=service.limits,
    )


class _CallResponse(Response):
    """Reads the request's body too, so that one block holds the request's place in the queue from start to end."""

    def __init__(self, service: Service, bundle: str, call: RemoteCall) -> None:
        super().__init__()
        self._service, self._bundle, self._call = service, bundle, call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.serve(self._bundle, self._call, Request(scope, receive), send)


class _TokenCheck:
    """Refuses a request without the token. diffusers' client sets no headers, so it may be the URL's password."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def __call__(
        self,
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
        basic: Annotated[HTTPBasicCredentials | None, Depends(_BASIC)],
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
    elif isinstance(error, HTTPException) and error.status_code == HTTPStatus.NOT_FOUND:
        hint = "/openapi.json lists them; a server that has several bundles takes /NAME/decode and /NAME/encode"
        error = HTTPException(HTTPStatus.NOT_FOUND, f"there is no such route. {hint}")
    return error_response(error, record_of(request.scope).id)
