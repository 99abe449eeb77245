"""A request to `/encode`."""

import math
from collections.abc import Callable, Generator, Iterator

import torch
from torch import Tensor

from halovae.bundle.dtypes import dtype_name
from halovae.errors import InputError, NonFiniteError
from halovae.integrations.server.calls import Answer, tensor_answer
from halovae.integrations.server.limits import Limits
from halovae.integrations.server.queries import EncodeQuery, as_tensor, tensor_bytes
from halovae.io.media.picture_reader import read_sent_picture
from halovae.io.pixels import takes_alpha
from halovae.runtime.vae import VAE


class EncodeCall:
    """The answer is the posterior's mean, so the same request always gets the same one."""

    def __init__(self, vae: VAE, limits: Limits, query: EncodeQuery) -> None:
        self._vae, self._limits, self._query = vae, limits, query
        self.body_bytes: int | None = None
        query.check_scaling(vae)
        if not query.shape and query.dtype is None:
            return
        if len(query.shape) < 4 or query.dtype is None:
            raise InputError("a tensor of pixels needs a dtype and a shape of 4 or 5 axes; a picture needs neither")
        self.body_bytes = tensor_bytes(query.shape, query.dtype)
        batch, *others = query.shape
        *length, height, width = others[:-1] if query.dtype == "uint8" else others[1:]
        limits.check_frames(batch * math.prod(length), height, width)

    def read(self, body: bytearray) -> Tensor:
        if self._query.dtype is not None:
            return as_tensor(body, self._query.shape, self._query.dtype)

        def check_size(height: int, width: int) -> None:
            self._limits.check_frames(1, height, width)

        return torch.from_numpy(read_sent_picture(body, takes_alpha(self._vae.info.traits), check_size))[None]

    def compute(self, x: Tensor, check_wanted: Callable[[], None]) -> Generator[Tensor, None, None]:
        latents = self._vae.encode(x, progress=lambda *_: check_wanted()).mean
        scaled = self._query.from_vae_space(self._vae, latents).cpu()
        if not scaled.isfinite().all():
            raise NonFiniteError(
                f"the scaled latents overflow {dtype_name(scaled.dtype)}; check the scale and the shift"
            )
        yield scaled

    def answer(self, pieces: Iterator[Tensor]) -> Answer:
        return tensor_answer(pieces)
