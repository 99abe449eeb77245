"""What the server needs to know of a request to decode or to encode."""

import json
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halovae.bundle.dtypes import dtype_name

TENSOR_TYPE = "tensor/binary"


class Answer(NamedTuple):
    headers: dict[str, str]
    body: Iterator[bytes | memoryview]


class Call(Protocol):
    """Its constructor checks all that the request's headers tell. Only `compute` runs on the VAE's thread."""

    body_bytes: int | None  # None if the request does not fix them

    def read(self, body: bytearray) -> Tensor:
        """Returns the input."""

    def compute(self, x: Tensor, check_wanted: Callable[[], None]) -> Generator[Tensor, None, None]:
        """Yields the result on the host, in pieces. `check_wanted()` raises once the client has gone."""

    def answer(self, pieces: Iterator[Tensor]) -> Answer:
        """Waits for the first piece, so that an early error can still have a status of its own."""


def tensor_answer(pieces: Iterator[Tensor], length: int | None = None) -> Answer:
    """The pieces lie end to end along the first axis, which has this `length`. With None, there is only one."""
    first = next(pieces)
    shape = [length or len(first), *first.shape[1:]]
    return Answer(_tensor_headers(shape, first.dtype), map(bytes_of, chain([first], pieces)))


def _tensor_headers(shape: Sequence[int], dtype: torch.dtype) -> dict[str, str]:
    return {
        "Content-Type": TENSOR_TYPE,
        "Content-Length": str(math.prod(shape) * dtype.itemsize),
        "shape": json.dumps(shape),
        "dtype": dtype_name(dtype),
    }


def bytes_of(tensor: Tensor) -> memoryview:
    """Returns the tensor's own memory if it is dense, and otherwise a copy's."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
