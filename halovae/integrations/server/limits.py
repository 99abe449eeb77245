"""The server's limits, and the HTTP statuses with which it refuses a request or reports an error."""

import logging
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from halovae._util.quantities import ceil_div, format_bytes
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


def error_response(error: Exception, request_id: str) -> JSONResponse:
    """Returns an error as JSON, which diffusers' client shows. A fault of the server's own is told only to its log."""
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if is_out_of_memory(error):
        error = MemoryLimitError("the server ran out of memory; try again later, or with a smaller input")
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return JSONResponse({"error": str(error)}, status)
    log_failure(error, request_id)
    return JSONResponse({"error": "the server has failed; its log says why"}, HTTPStatus.INTERNAL_SERVER_ERROR)


def log_failure(error: Exception, request_id: str) -> None:
    traceback = None if isinstance(error, HalovaeError) else error
    log.error("request %s has failed: %s", request_id, error, exc_info=traceback)


class Extent(NamedTuple):
    """The pixels that a request sends or asks for."""

    frames: int  # in all of a batch's clips
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}"


@dataclass(frozen=True)
class ServerLimits:
    """What one request may ask of the server, and how many it takes at once. Each has a flag of its name."""

    max_body: int  # bytes
    max_answer: int  # bytes, before any compression
    max_size: tuple[int, int]  # pixels; a frame may also be this size turned on its side
    max_frames: int  # in all of a batch's clips
    max_queue: int  # requests, from their headers to the end of their answers
    client_timeout: float  # seconds for which a client may get nowhere
    drain_timeout: float  # seconds that the requests have to end, once the server is to stop

    def check_body(self, nbytes: int, what: str = "the body") -> None:
        if nbytes > self.max_body:
            raise too_large(f"{what} has {format_bytes(nbytes)}, and the limit is {format_bytes(self.max_body)}")

    def check_answer(self, nbytes: int, what: str = "the answer") -> None:
        if nbytes > self.max_answer:
            raise too_large(
                f"{what} would take {format_bytes(nbytes)}, and the limit is {format_bytes(self.max_answer)}"
            )

    def check_frames(self, count: int, height: int, width: int, multiple: int = 1) -> None:
        """The largest sides count as rounded up to a `multiple`, so that the latents of padded frames can come back."""
        shorter, longer = sorted(ceil_div(side, multiple) * multiple for side in self.max_size)
        if max(height, width) > longer or min(height, width) > shorter:
            most_rows, most_columns = self.max_size
            raise too_large(
                f"the frames are {height}x{width} pixels, and the limit is {most_rows}x{most_columns}; "
                "scale them down, or give the server a larger --max-size"
            )
        if count > self.max_frames:
            raise too_large(f"the request has {count} frames, and the limit is {self.max_frames}")
