"""Latent files: halovae's own safetensors, NumPy's .npy, torch's .pt, and ComfyUI's .latent."""

import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import msgspec
import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from halovae._util.files import atomic_file
from halovae.errors import InputError, OutputError, brief

FORMAT = 1
SUFFIXES = (".safetensors", ".latent", ".npy", ".pt")

Space = Literal["vae", "diffusion"]
_Count = Annotated[int, msgspec.Meta(gt=0)]

_OURS, _COMFY, _COMFY_MARKER = "latents", "latent_tensor", "latent_format_version_0"
_COMFY_OLD_SCALE = 0.18215  # files without the marker hold their values times this


class Provenance(msgspec.Struct, frozen=True):
    """What our own files record, so that a clip comes back at its own length, size and rate."""

    format: int
    space: Space
    family: str
    frames: _Count
    height: _Count
    width: _Count
    rate: tuple[_Count, _Count] | None  # frames per second, as a fraction


@dataclass(frozen=True)
class LatentFile:
    shape: tuple[int, ...]  # (B, C, T, H, W)
    provenance: Provenance | None
    frame: Callable[[int], Tensor]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.frame, range(self.shape[2]))


def read_latents(path: Path) -> LatentFile:
    """The content decides the format. Frames are read as they are asked for."""
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head[8:] == b"{":
            shape, provenance, take = _open_safetensors(path)
        else:
            whole = _open_array(path) if head.startswith(b"\x93NUMPY") else _open_pickle(path)
            shape, provenance, take = tuple(whole.shape), None, lambda index: _as_tensor(whole[index])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except InputError:
        raise
    except Exception as error:  # the parsers raise many types for a damaged file
        raise InputError(f"{path} is damaged or not a latent file ({', '.join(SUFFIXES)}): {brief(error)}") from error
    if len(shape) not in (4, 5) or 0 in shape:
        raise InputError(f"{path} must hold latents (B, C, T, H, W) or (B, C, H, W), found {shape}")
    if len(shape) == 4:
        return LatentFile((*shape[:2], 1, *shape[2:]), provenance, lambda _: take(np.s_[:]).unsqueeze(2))
    return LatentFile(shape, provenance, lambda index: take(np.s_[:, :, index : index + 1]))


def _open_safetensors(path: Path) -> tuple[tuple[int, ...], Provenance | None, Callable[[Any], Tensor]]:
    with safe_open(path, "pt") as file:
        keys, record = file.keys(), (file.metadata() or {}).get("halovae")
        key = next((key for key in (_OURS, _COMFY) if key in keys), keys[0] if len(keys) == 1 else None)
        if key is None:
            raise InputError(f"{path} must hold one tensor, or one named {_OURS!r} or {_COMFY!r}; found {len(keys)}")
        shape = tuple(file.get_slice(key).get_shape())
    if record is not None and (version := json.loads(record)["format"]) > FORMAT:
        raise InputError(f"{path} has format {version}, and this halovae reads up to {FORMAT}; upgrade halovae")

    def take(index: Any) -> Tensor:
        with safe_open(path, "pt") as file:  # a mapping that stayed open would grow with the clip
            values = file.get_slice(key)[index].clone()
        return values.float() / _COMFY_OLD_SCALE if key == _COMFY and _COMFY_MARKER not in keys else values

    return shape, None if record is None else msgspec.json.decode(record, type=Provenance), take


def _open_array(path: Path) -> np.ndarray:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.dtype.kind != "f":
        raise InputError(f"{path} must hold floating-point latents, found {array.dtype}")
    return array


def _open_pickle(path: Path) -> Tensor:
    content = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(content, dict):
        content = next((content[key] for key in (_OURS, "samples") if key in content), list(content.values()))
    if isinstance(content, list | tuple) and len(content) == 1:
        content = content[0]
    if not isinstance(content, Tensor):
        raise InputError(f"{path} must hold one tensor, or a dictionary with {_OURS!r} or 'samples'")
    return content


def _as_tensor(values: np.ndarray | Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float32))


def write_latents(path: Path, chunks: Iterable[Tensor], provenance: Callable[[], Provenance], image: bool) -> None:
    """Write (1, C, T, H, W) chunks as float32. `provenance` is asked once they have run out.

    The formats put channels before frames, and the length first, so chunks wait in a file beside `path`. Memory stays
    flat for all but .pt. With `image`, the formats of other programs get (T, C, H, W), as they expect.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise OutputError(f"cannot write latents as {path.name}; end the name in {', '.join(SUFFIXES)}")
    with atomic_file(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool:
        frames = 0
        for chunk in chunks:
            _, channels, length, *size = chunk.shape
            spool.write(chunk[0].transpose(0, 1).to("cpu", torch.float32).contiguous().numpy().data)
            frames += length
        plane = 4 * math.prod(size)
        frames_first = image and suffix != ".safetensors"
        shape = (frames, channels, *size) if frames_first else (1, channels, frames, *size)
        order = np.arange(frames * channels).reshape(frames, channels)

        def planes() -> Iterator[bytes]:
            for index in (order if frames_first else order.T).flat:
                spool.seek(int(index) * plane)
                yield spool.read(plane)

        with partial.open("wb") as file:
            if suffix == ".pt":
                torch.save(torch.frombuffer(bytearray().join(planes()), dtype=torch.float32).view(shape), file)
                return
            if suffix == ".npy":
                np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            else:
                _write_safetensors_header(file, shape, provenance(), comfy=suffix == ".latent")
            file.writelines(planes())


def _write_safetensors_header(file: BinaryIO, shape: tuple[int, ...], provenance: Provenance, comfy: bool) -> None:
    """By hand, because the safetensors library writes only tensors that are whole in memory."""
    nbytes = 4 * math.prod(shape)
    header = {
        "__metadata__": {"halovae": msgspec.json.encode(provenance).decode()},
        _COMFY if comfy else _OURS: {"dtype": "F32", "shape": shape, "data_offsets": [0, nbytes]},
    }
    if comfy:
        header[_COMFY_MARKER] = {"dtype": "F32", "shape": [0], "data_offsets": [nbytes, nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
