"""Writes latent files from a stream of chunks."""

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
from halovae.io.latents.formats import LATENTS_KEY, METADATA_KEY, SUFFIXES, TIMESTAMPS_KEY, Provenance

_FLOAT32_BYTES = 4


def write_latents(
    path: Path,
    chunks: Iterable[Tensor],
    provenance: Callable[[], Provenance],
    image: bool,
    *,
    are_stills: bool = False,
    timestamps: Callable[[], np.ndarray | None] = lambda: None,
) -> None:
    """Writes (1, C, T, H, W) chunks as float32, in the format that the suffix names.

    `provenance` and `timestamps` are called after the last chunk, when they are known. With `image`, the formats of
    other programs get (T, C, H, W), as they expect. A video VAE's frames that `are_stills` become a batch of
    (T, C, 1, H, W). Only .pt needs the whole clip in memory.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise OutputError(f"cannot write latents as {path.name}; end the name in {', '.join(SUFFIXES)}")
    with output_file(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool:
        frames, channels, height, width = _write_spool(spool, chunks)
        if frames == 0:
            raise InputError(f"cannot write {path}: there are no latent frames; pass at least one")

        shape: tuple[int, ...]
        places: Iterable[int] = range(frames * channels)  # of the planes in the spool
        if are_stills:
            shape = (frames, channels, 1, height, width)
        elif image and suffix != ".safetensors":
            shape = (frames, channels, height, width)
        else:
            shape = (1, channels, frames, height, width)
            places = (frame * channels + channel for channel in range(channels) for frame in range(frames))
        planes = _read_planes(spool, places, _FLOAT32_BYTES * height * width)

        with partial.open("wb") as file:
            if suffix == ".pt":
                _write_pt(file, shape, planes)
            elif suffix == ".npy":
                _write_npy(file, shape, planes)
            elif suffix == ".npz":
                _write_npz(file, shape, planes)
            else:
                _write_safetensors(file, shape, planes, provenance(), timestamps(), for_comfy=suffix == comfy.SUFFIX)


def _write_spool(spool: BinaryIO, chunks: Iterable[Tensor]) -> tuple[int, int, int, int]:
    """Keeps the chunks on disk, as float32 (T, C, H, W), and returns that shape.

    They cannot go straight to their file: its header states the length, and it holds all the frames of one channel
    before those of the next.
    """
    frames = channels = height = width = 0
    for chunk in chunks:
        _, channels, chunk_frames, height, width = chunk.shape
        frames_first = chunk[0].transpose(0, 1).to("cpu", torch.float32).contiguous()
        spool.write(frames_first.numpy().data)
        frames += chunk_frames
    return frames, channels, height, width


def _read_planes(spool: BinaryIO, places: Iterable[int], plane_bytes: int) -> Iterator[bytes]:
    """Yields the spool's planes in the order of `places`. A plane is one channel of one frame."""
    for place in places:
        spool.seek(place * plane_bytes)
        yield spool.read(plane_bytes)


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
    file: BinaryIO,
    shape: tuple[int, ...],
    planes: Iterable[bytes],
    provenance: Provenance,
    timestamps: np.ndarray | None,
    for_comfy: bool,
) -> None:
    """Writes the format by hand, because the safetensors library takes only tensors that are whole in memory."""
    start = 0 if timestamps is None else timestamps.nbytes  # they come first, where they are aligned
    end = start + _FLOAT32_BYTES * math.prod(shape)
    key = comfy.LATENTS_KEY if for_comfy else LATENTS_KEY
    header = {
        "__metadata__": {METADATA_KEY: msgspec.json.encode(provenance).decode()},
        key: {"dtype": "F32", "shape": shape, "data_offsets": [start, end]},
    }
    if for_comfy:
        header[comfy.MARKER_KEY] = {"dtype": "F32", "shape": [0], "data_offsets": [end, end]}
    if timestamps is not None:
        header[TIMESTAMPS_KEY] = {"dtype": "I64", "shape": timestamps.shape, "data_offsets": [0, start]}
    text = json.dumps(header).encode()
    text = text.ljust(8 * ceil_div(len(text), 8))  # spaces, so that the data starts at a multiple of 8 bytes
    file.write(len(text).to_bytes(8, "little"))
    file.write(text)
    if timestamps is not None:
        file.write(timestamps.astype("<i8", copy=False).data)
    file.writelines(planes)
