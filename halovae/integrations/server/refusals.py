"""Turns errors into HTTP statuses, with a message in JSON."""

import logging
from http import HTTPStatus

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from halovae.errors import HalovaeError, InputError, MemoryLimitError, NonFiniteError, RankLostError, is_out_of_memory

log = logging.getLogger("halovae")

_STATUSES = {
    InputError: HTTPStatus.BAD_REQUEST,
    NonFiniteError: HTTPStatus.BAD_REQUEST,
    MemoryLimitError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    RankLostError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def too_large(message: str) -> HTTPException:
    return HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def unavailable(message: str) -> HTTPException:
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, headers={"Retry-After": "1"})


def error_response(error: Exception) -> JSONResponse:
    """diffusers' client shows a message only if it is JSON. A fault of the server's own is told only to its log."""
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if is_out_of_memory(error):
        error = MemoryLimitError("the server ran out of memory; try again later, or with a smaller input")
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return JSONResponse({"error": str(error)}, status)
    log_failure(error)
    return JSONResponse({"error": "the server has failed; its log says why"}, HTTPStatus.INTERNAL_SERVER_ERROR)


def log_failure(error: Exception) -> None:
    log.error("a request has failed: %s", error, exc_info=None if isinstance(error, HalovaeError) else error)
