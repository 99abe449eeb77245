"""Writes latent files from a stream of chunks."""

import io
import json
import math
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from halovae._util.files import output_file
from halovae._util.quantities import ceil_div
from halovae.errors import InputError, OutputError
from halovae.io.latents import comfy
from halovae.io.latents.formats import LATENTS_KEY, LOGVAR_KEY, METADATA_KEY, SUFFIXES, TIMESTAMPS_KEY, Provenance

_ITEM_BYTES = {"F32": 4, "I64": 8}  # by safetensors' names
_SPOOL_IN_MEMORY = 2**22  # in bytes; a still's latents need no file


class Array(NamedTuple):
    """A tensor that need not be in memory."""

    shape: tuple[int, ...]
    pieces: Iterable[bytes | memoryview]  # of its values, in order
    dtype: str = "F32"


class Spool:
    """Keeps a clip's chunks on disk.

    They cannot go straight to their file: its header states the length, and it holds all the frames of one channel
    before those of the next.
    """

    def __init__(self, file: IO[bytes], chunks: Iterable[Tensor]) -> None:
        """Takes (1, C, T, H, W) chunks."""
        self._file = file
        self.frames = self.channels = self.height = self.width = 0
        for chunk in chunks:
            _, self.channels, frames, self.height, self.width = chunk.shape
            frames_first = chunk[0].transpose(0, 1).to("cpu", torch.float32).contiguous()
            file.write(frames_first.numpy().data)
            self.frames += frames

    def planes(self, channels: range, frames_first: bool = False) -> Iterator[bytes]:
        """Yields some channels as float32 (C, T, H, W), or as (T, C, H, W). A plane is one channel of one frame."""
        plane_bytes, frames = _ITEM_BYTES["F32"] * self.height * self.width, range(self.frames)
        by_channel = ((frame, channel) for channel in channels for frame in frames)
        for frame, channel in product(frames, channels) if frames_first else by_channel:
            self._file.seek((frame * self.channels + channel) * plane_bytes)
            yield self._file.read(plane_bytes)


@contextmanager
def spooled(chunks: Iterable[Tensor], folder: Path) -> Iterator[Spool]:
    with tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, dir=str(folder)) as file:
        yield Spool(file, chunks)


def write_latents(
    path: Path,
    chunks: Iterable[Tensor],
    provenance: Callable[[], Provenance],
    image: bool,
    *,
    are_stills: bool = False,
    has_logvar: bool = False,
    timestamps: Callable[[], np.ndarray | None] = lambda: None,
) -> None:
    """Writes (1, C, T, H, W) chunks as float32, in the format that the suffix names.

    `provenance` and `timestamps` are called after the last chunk, when they are known. With `image`, the formats of
    other programs get (T, C, H, W), as they expect. A video VAE's frames that `are_stills` become a batch of
    (T, C, 1, H, W). With `has_logvar`, the second half of the channels is that. Only .pt needs the clip in memory.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise OutputError(f"cannot write latents as {path.name}; end the name in {', '.join(SUFFIXES)}")
    if has_logvar and suffix != ".safetensors":
        raise OutputError(f"cannot write a log-variance into {path.name}; end the name in .safetensors")
    with output_file(path) as partial, spooled(chunks, partial.parent) as spool:
        if spool.frames == 0:
            raise InputError(f"cannot write {path}: there are no latent frames; pass at least one")

        channels, size = spool.channels // 2 if has_logvar else spool.channels, (spool.height, spool.width)
        shape: tuple[int, ...]
        if are_stills:
            shape, frames_first = (spool.frames, channels, 1, *size), True
        elif image and suffix != ".safetensors":
            shape, frames_first = (spool.frames, channels, *size), True
        else:
            shape, frames_first = (1, channels, spool.frames, *size), False
        latents = Array(shape, spool.planes(range(channels), frames_first))

        with partial.open("wb") as file:
            if suffix in _PLAIN_WRITERS:
                _PLAIN_WRITERS[suffix](file, latents)
                return
            arrays = {}
            if (stamps := timestamps()) is not None:  # they come first, where they are aligned
                arrays[TIMESTAMPS_KEY] = Array(stamps.shape, [stamps.astype("<i8", copy=False).data], "I64")
            if suffix == comfy.SUFFIX:
                arrays |= {comfy.LATENTS_KEY: latents, comfy.MARKER_KEY: Array((0,), [])}
            else:
                arrays[LATENTS_KEY] = latents
            if has_logvar:
                arrays[LOGVAR_KEY] = Array(shape, spool.planes(range(channels, spool.channels), frames_first))
            write_safetensors(file, arrays, {METADATA_KEY: msgspec.json.encode(provenance()).decode()})


def write_safetensors(file: BinaryIO, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Writes the format by hand, because the safetensors library takes only tensors that are whole in memory."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, array in arrays.items():
        start, end = end, end + _ITEM_BYTES[array.dtype] * math.prod(array.shape)
        header[name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(8 * ceil_div(len(text), 8))  # spaces, so that the data starts at a multiple of 8 bytes
    file.write(len(text).to_bytes(8, "little"))
    file.write(text)
    for array in arrays.values():
        file.writelines(array.pieces)


def _write_pt(file: IO[bytes], latents: Array) -> None:
    """Saves into memory first, since torch would report a full disk as an internal error."""
    content = io.BytesIO()
    torch.save(torch.frombuffer(bytearray().join(latents.pieces), dtype=torch.float32).view(latents.shape), content)
    file.write(content.getbuffer())


def _write_npy(file: IO[bytes], latents: Array) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": latents.shape})
    file.writelines(latents.pieces)


def _write_npz(file: IO[bytes], latents: Array) -> None:
    with zipfile.ZipFile(file, "w") as archive, archive.open(f"{LATENTS_KEY}.npy", "w", force_zip64=True) as member:
        _write_npy(member, latents)


_PLAIN_WRITERS = {".pt": _write_pt, ".npy": _write_npy, ".npz": _write_npz}  # of the formats that record nothing
