"""Reading latent files, a frame at a time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from halovae._util.files import system_reason
from halovae.errors import InputError, brief
from halovae.io.latents.formats import (
    COMFY_LATENTS_KEY,
    COMFY_MARKER_KEY,
    FORMAT,
    LATENTS_KEY,
    METADATA_KEY,
    SUFFIXES,
    Provenance,
)

_COMFY_OLD_SCALE = 0.18215  # ComfyUI's files without the marker hold their values times this


@dataclass(frozen=True)
class LatentFile:
    shape: tuple[int, ...]  # (B, C, T, H, W)
    provenance: Provenance | None
    frame: Callable[[int], Tensor]  # reads the frame at an index, as (B, C, 1, H, W)

    def __iter__(self) -> Iterator[Tensor]:
        for index in range(self.shape[2]):
            yield self.frame(index)


@dataclass(frozen=True)
class _StoredTensor:
    """A file's tensor, in the shape in which it was saved."""

    shape: tuple[int, ...]
    read: Callable[[Any], Tensor]  # returns the part that an index such as np.s_[:, :, 0:1] selects
    provenance: Provenance | None = None


def read_latents(path: Path) -> LatentFile:
    """Opens a latent file. Its frames are read as they are asked for."""
    try:
        stored = _open_by_content(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {system_reason(error)}") from error
    except InputError:
        raise
    except Exception as error:  # the parsers raise many types for a damaged file
        raise InputError(f"{path} is damaged or not a latent file ({', '.join(SUFFIXES)}): {brief(error)}") from error
    if len(stored.shape) not in (4, 5) or 0 in stored.shape:
        raise InputError(f"{path} must hold latents (B, C, T, H, W) or (B, C, H, W), found {stored.shape}")

    if len(stored.shape) == 5:
        return LatentFile(stored.shape, stored.provenance, lambda index: stored.read(np.s_[:, :, index : index + 1]))
    batch, channels, height, width = stored.shape
    one_frame_shape = (batch, channels, 1, height, width)
    return LatentFile(one_frame_shape, stored.provenance, lambda _index: stored.read(np.s_[:]).unsqueeze(2))


def _open_by_content(path: Path) -> _StoredTensor:
    """Tells the format from the first bytes, since other programs save these formats under any suffix."""
    with path.open("rb") as file:
        head = file.read(9)
    if head[8:] == b"{":  # safetensors starts with a length of 8 bytes, and then JSON
        return _open_safetensors(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _open_npy(path)
    return _open_pt(path)


def _open_safetensors(path: Path) -> _StoredTensor:
    with safe_open(path, "pt") as file:
        keys = file.keys()
        key = _latents_key(path, keys)
        shape = tuple(file.get_slice(key).get_shape())
        provenance = _parse_provenance(path, file.metadata())
    is_scaled = key == COMFY_LATENTS_KEY and COMFY_MARKER_KEY not in keys

    def read(index: Any) -> Tensor:
        # The file is mapped anew each time, since the memory of a mapping that stayed open would grow with the clip.
        with safe_open(path, "pt") as file:
            values = file.get_slice(key)[index].clone()
        if is_scaled:
            return values.float() / _COMFY_OLD_SCALE
        return values

    return _StoredTensor(shape, read, provenance)


def _latents_key(path: Path, keys: list[str]) -> str:
    for key in (LATENTS_KEY, COMFY_LATENTS_KEY):
        if key in keys:
            return key
    if len(keys) == 1:
        return keys[0]
    raise InputError(
        f"{path} must hold one tensor, or one named {LATENTS_KEY!r} or {COMFY_LATENTS_KEY!r}; found {len(keys)}"
    )


def _parse_provenance(path: Path, metadata: dict[str, str] | None) -> Provenance | None:
    if metadata is None or METADATA_KEY not in metadata:
        return None
    text = metadata[METADATA_KEY]
    version = json.loads(text)["format"]  # checked first, since a later format may have other fields
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this halovae reads up to {FORMAT}; upgrade halovae")
    return msgspec.json.decode(text, type=Provenance)


def _open_npy(path: Path) -> _StoredTensor:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.dtype.kind != "f":
        raise InputError(f"{path} must hold floating-point latents, found {array.dtype}")
    return _StoredTensor(array.shape, lambda index: torch.from_numpy(np.array(array[index], dtype=np.float32)))


def _open_pt(path: Path) -> _StoredTensor:
    tensor = _unwrap(torch.load(path, map_location="cpu", weights_only=True))
    if not isinstance(tensor, Tensor):
        raise InputError(f"{path} must hold one tensor, or a dictionary with {LATENTS_KEY!r} or 'samples'")
    return _StoredTensor(tuple(tensor.shape), lambda index: tensor[index])


def _unwrap(content: object) -> object:
    """Takes the latents out of the dictionary, or the list of one item, in which they may have been saved."""
    if isinstance(content, dict):
        if LATENTS_KEY in content:
            content = content[LATENTS_KEY]
        elif "samples" in content:
            content = content["samples"]
        else:
            content = list(content.values())
    if isinstance(content, list | tuple) and len(content) == 1:
        return content[0]
    return content
