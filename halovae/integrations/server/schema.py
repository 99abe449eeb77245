"""The JSON that the server answers with, and what else its OpenAPI schema cannot read from the routes' signatures."""

from http import HTTPStatus
from typing import Any, Literal

from pydantic import BaseModel, Field

from halovae.bundle.traits import PartName
from halovae.integrations.server.calls import TENSOR_TYPE
from halovae.integrations.server.limits import ServerLimits
from halovae.integrations.server.request_log import ID_HEADER, ID_PATTERN


class Error(BaseModel):
    error: str


class Status(BaseModel):
    status: Literal["live", "ready"]


class BundleInfo(BaseModel):
    """A bundle's model, and how the server runs it."""

    halovae: str = Field(description="The server's version.")
    family: str
    title: str
    parts: list[PartName]
    latent_channels: int
    stride: int = Field(description="Pixels for each latent row or column.")
    time_stride: int | None = Field(description="Frames for each latent frame after the first; null for images.")
    min_side: int = Field(description="The least height and width, in pixels.")
    checkpoint: str = Field(description="The SHA-256 of the weights that the bundle was exported from.")
    dtype: str
    encoder_dtype: str
    backend: str
    device: str
    ranks: int
    strategy: str
    limits: ServerLimits


class ServerInfo(BaseModel):
    """A server that has several bundles."""

    halovae: str = Field(description="The server's version.")
    bundles: dict[str, BundleInfo]
    limits: ServerLimits


_MEANINGS = {
    HTTPStatus.BAD_REQUEST: "Bad input, or a result that is not finite.",
    HTTPStatus.UNAUTHORIZED: "The token is missing or wrong.",
    HTTPStatus.REQUEST_TIMEOUT: "The body came too slowly.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "The request is past a limit, or needs too much memory.",
    HTTPStatus.INTERNAL_SERVER_ERROR: "A fault of the server's. Only its log has the details.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The server is warming up, its queue is full, or it has lost a rank.",
}


def _error(description: str) -> dict[str, Any]:
    """Given as a `model`, it would get the media type of the route's good answer."""
    return {"description": description, "content": {"application/json": {"schema": Error.model_json_schema()}}}


def errors(*statuses: HTTPStatus) -> dict[int | str, dict[str, Any]]:
    return {status.value: _error(_MEANINGS[status]) for status in statuses}


def _header(description: str) -> dict[str, Any]:
    return {"description": description, "schema": {"type": "string"}}


def _files(*media_types: str) -> dict[str, Any]:
    return {media_type: {"schema": {"type": "string", "format": "binary"}} for media_type in media_types}


def _call(sends: str, sent_types: list[str], answer: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that describe a route which calls the VAE."""
    failures = errors(*(status for status in _MEANINGS if status != HTTPStatus.UNAUTHORIZED))
    return {
        "openapi_extra": {"requestBody": {"description": sends, "required": True, "content": _files(*sent_types)}},
        # Without "default", FastAPI would list its own 422, which this server never sends.
        "responses": {200: answer, **failures, "default": _error("Any other error.")},
    }


_TENSOR = "raw bytes, little-endian and in row-major order"
_TENSOR_HEADERS = {"shape": _header("Of a tensor, as a JSON list."), "dtype": _header("Of a tensor.")}

DECODE = _call(
    f"The latents' {_TENSOR}.",
    [TENSOR_TYPE],
    {
        "description": "As `output_type` says. `pil` gives a picture, or with `Accept: tensor/binary` float frames.",
        "headers": _TENSOR_HEADERS,
        "content": _files(TENSOR_TYPE, "image/jpeg", "image/png", "video/mp4"),
    },
)
ENCODE = _call(
    f"With `shape` and `dtype`, the pixels' {_TENSOR}. Otherwise a file, which is told by its content.",
    [TENSOR_TYPE, "image/jpeg", "image/png", "video/mp4"],
    {
        "description": "The posterior's mean.",
        "headers": {**_TENSOR_HEADERS, "X-Source-Size": _header("FRAMESxHEIGHTxWIDTH, before any padding.")},
        "content": _files(TENSOR_TYPE),
    },
)


def with_request_ids(schema: dict[str, Any]) -> dict[str, Any]:
    """Adds the header that every request may have, and that every answer has."""
    parameter = {"name": ID_HEADER, "in": "header", **_header("An id for the log. One that is not plain is replaced.")}
    header = {
        "description": "The request's id in the server's log.",
        "required": True,
        "schema": {"type": "string", "pattern": f"^{ID_PATTERN}$"},
    }
    for operation in (operation for methods in schema["paths"].values() for operation in methods.values()):
        operation["parameters"] = [*operation.get("parameters", []), parameter]
        for response in operation["responses"].values():
            response["headers"] = {**response.get("headers", {}), ID_HEADER: header}
    return schema
