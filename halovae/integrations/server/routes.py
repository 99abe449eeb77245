"""The server's routes, and who may use them."""

import secrets
from dataclasses import asdict
from fractions import Fraction
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBasicCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from halovae._util.version import __version__
from halovae.bundle.dtypes import dtype_name
from halovae.bundle.traits import PartName
from halovae.errors import HalovaeError, InputError
from halovae.integrations.server.calls import Call
from halovae.integrations.server.decoding import DecodeCall
from halovae.integrations.server.encoding import EncodeCall
from halovae.integrations.server.metrics import CountRequests, new_registry
from halovae.integrations.server.queries import DecodeQuery, EncodeQuery
from halovae.integrations.server.refusals import error_response
from halovae.integrations.server.service import Service


def make_app(service: Service, token: str | None, fps: Fraction) -> FastAPI:
    """With a `token`, every route but `/health` needs it."""
    vae, registry = service.vae, new_registry(service)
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
        return _describe(service)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.check_ready()
        return {"status": "ready"}

    app.include_router(guarded)
    app.add_middleware(CountRequests, registry=registry)
    for kind in (HalovaeError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


class _CallResponse(Response):
    """Reads the request's body too, so that one block holds the request's place in the queue from start to end."""

    def __init__(self, service: Service, call: Call) -> None:
        super().__init__()
        self._service, self._call = service, call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.serve(self._call, Request(scope, receive), send)


class _TokenCheck:
    """diffusers' client sets no headers, so the token may also be the password in its URL."""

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


def _describe(service: Service) -> dict[str, Any]:
    vae = service.vae
    model_keys = ("family", "title", "parts", "latent_channels", "stride", "time_stride", "min_side", "checkpoint")
    return {
        "halovae": __version__,
        **{key: getattr(vae.info, key) for key in model_keys},
        "dtype": dtype_name(vae.dtype),
        "encoder_dtype": dtype_name(vae.encoder_dtype),
        "backend": vae.backend,
        "device": str(vae.device),
        "ranks": vae.ranks,
        "strategy": vae.strategy,
        "limits": asdict(service.limits),
    }
