"""Writing latent files from a stream of chunks."""

import io
import json
import math
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, BinaryIO

import msgspec
import numpy as np
import torch
from torch import Tensor

from halovae._util.files import output_file
from halovae._util.quantities import ceil_div
from halovae.errors import InputError, OutputError
from halovae.io.latents import comfy
from halovae.io.latents.formats import LATENTS_KEY, METADATA_KEY, SUFFIXES, Provenance

_FLOAT32_BYTES = 4


def write_latents(path: Path, chunks: Iterable[Tensor], provenance: Callable[[], Provenance], image: bool) -> None:
    """Writes (1, C, T, H, W) chunks as float32, in the format that the suffix names.

    `provenance` is called after the last chunk, when the clip's length is known. With `image`, the formats of other
    programs get (T, C, H, W), as they expect. Only .pt needs the whole clip in memory.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise OutputError(f"cannot write latents as {path.name}; end the name in {', '.join(SUFFIXES)}")
    with output_file(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool_file:
        spool = _Spool(spool_file)
        for chunk in chunks:
            spool.append(chunk)
        if spool.frames == 0:
            raise InputError(f"cannot write {path}: there are no latent frames; pass at least one")

        shape: tuple[int, ...]
        if image and suffix != ".safetensors":
            shape = (spool.frames, spool.channels, spool.height, spool.width)
            planes = spool.planes_by_frame()
        else:
            shape = (1, spool.channels, spool.frames, spool.height, spool.width)
            planes = spool.planes_by_channel()

        with partial.open("wb") as file:
            if suffix == ".pt":
                _write_pt(file, shape, planes)
            elif suffix == ".npy":
                _write_npy(file, shape, planes)
            elif suffix == ".npz":
                _write_npz(file, shape, planes)
            else:
                _write_safetensors(file, shape, planes, provenance(), for_comfy=suffix == comfy.SUFFIX)


class _Spool:
    """Keeps the chunks on disk, as float32 (T, C, H, W), until the last one has come.

    They cannot go straight to their file: its header states the length, and it holds all the frames of one channel
    before those of the next. A plane is one channel of one frame.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.frames = self.channels = self.height = self.width = 0

    def append(self, chunk: Tensor) -> None:
        _, self.channels, chunk_frames, self.height, self.width = chunk.shape
        frames_first = chunk[0].transpose(0, 1).to("cpu", torch.float32).contiguous()
        self._file.write(frames_first.numpy().data)
        self.frames += chunk_frames

    def planes_by_frame(self) -> Iterator[bytes]:
        for frame in range(self.frames):
            for channel in range(self.channels):
                yield self._read_plane(frame, channel)

    def planes_by_channel(self) -> Iterator[bytes]:
        for channel in range(self.channels):
            for frame in range(self.frames):
                yield self._read_plane(frame, channel)

    def _read_plane(self, frame: int, channel: int) -> bytes:
        plane_bytes = _FLOAT32_BYTES * self.height * self.width
        self._file.seek((frame * self.channels + channel) * plane_bytes)
        return self._file.read(plane_bytes)


def _write_pt(file: BinaryIO, shape: tuple[int, ...], planes: Iterable[bytes]) -> None:
    """Saves into memory first, since torch would report a full disk as an internal error."""
    content = io.BytesIO()
    torch.save(torch.frombuffer(bytearray().join(planes), dtype=torch.float32).view(shape), content)
    file.write(content.getbuffer())


def _write_npy(file: IO[bytes], shape: tuple[int, ...], planes: Iterable[bytes]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    file.writelines(planes)


def _write_npz(file: BinaryIO, shape: tuple[int, ...], planes: Iterable[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive, archive.open(f"{LATENTS_KEY}.npy", "w", force_zip64=True) as member:
        _write_npy(member, shape, planes)


def _write_safetensors(
    file: BinaryIO, shape: tuple[int, ...], planes: Iterable[bytes], provenance: Provenance, for_comfy: bool
) -> None:
    """Writes the format by hand, because the safetensors library takes only tensors that are whole in memory."""
    data_bytes = _FLOAT32_BYTES * math.prod(shape)
    key = comfy.LATENTS_KEY if for_comfy else LATENTS_KEY
    header = {
        "__metadata__": {METADATA_KEY: msgspec.json.encode(provenance).decode()},
        key: {"dtype": "F32", "shape": shape, "data_offsets": [0, data_bytes]},
    }
    if for_comfy:
        header[comfy.MARKER_KEY] = {"dtype": "F32", "shape": [0], "data_offsets": [data_bytes, data_bytes]}
    text = json.dumps(header).encode()
    text = text.ljust(8 * ceil_div(len(text), 8))  # spaces, so that the data starts at a multiple of 8 bytes
    file.write(len(text).to_bytes(8, "little"))
    file.write(text)
    file.writelines(planes)
