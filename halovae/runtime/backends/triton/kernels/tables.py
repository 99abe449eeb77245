"""Small tables on the device. As a kernel's constants, other values would make Triton compile the kernel anew."""

import weakref
from functools import lru_cache
from typing import TypeAlias

import torch
from torch import Tensor

Table: TypeAlias = tuple[tuple[float, ...], ...]

_ALIVE: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def on_device(table: Table, dtype: torch.dtype, device: torch.device) -> Tensor:
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return _upload(table, dtype, device, stream)


def live_tables() -> list[Tensor]:
    return list(_ALIVE.values())


def release_tables() -> None:
    _upload.cache_clear()


@lru_cache(maxsize=4096)
def _upload(table: Table, dtype: torch.dtype, device: torch.device, stream: int | None) -> Tensor:
    """Copies a table to the device without waiting, since another rank can hold the stream up.

    Only later work on the same stream is sure to see the copy, so `stream` is part of the cache's key.
    """
    tensor = torch.tensor(table, dtype=dtype, device="cpu").to(device, non_blocking=True)
    _ALIVE[id(tensor)] = tensor
    return tensor
