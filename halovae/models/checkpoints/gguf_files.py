"""Reads a GGUF file, through the `gguf` package."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halovae.errors import optional_dependencies
from halovae.models.checkpoints.checkpoint import Checkpoint

_TRUE_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI's converter reshapes some tensors, and keeps their shapes under this


def read_gguf(path: Path) -> Checkpoint:
    with optional_dependencies():
        import gguf

    reader = gguf.GGUFReader(path, mode="c")  # torch needs a writable map, and this one never changes the file
    metadata = {
        name: field.contents() for name, field in reader.fields.items() if field.types == [gguf.GGUFValueType.STRING]
    }
    tensors = {}
    for stored in reader.tensors:
        true_shape = reader.get_field(_TRUE_SHAPE + stored.name)
        shape = stored.shape.tolist()[::-1] if true_shape is None else true_shape.contents()
        tensors[stored.name] = _tensor(stored, shape, is_swapped=reader.byte_order == "S")
    return Checkpoint(str(path), tensors, dict(json.loads(metadata.get("config", "{}"))), metadata=metadata)


def _tensor(stored: Any, shape: list[int], is_swapped: bool) -> Tensor:
    """Returns a tensor's values, which stay in the file if they can."""
    import gguf

    values = np.asarray(stored.data)
    if stored.tensor_type == gguf.GGMLQuantizationType.BF16:  # NumPy lacks it, so it comes as bytes
        bits = values.view(np.int16)
        return torch.from_numpy(bits.byteswap() if is_swapped else bits).view(torch.bfloat16).reshape(shape)
    if values.dtype != np.uint8:
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False)).reshape(shape)
    if stored.name.endswith(".weight"):
        # It is quantised in blocks. That is refused later if the weight is the VAE's, as integers are. Another model's
        # may be in the same file, so this takes no memory.
        return torch.zeros((), dtype=torch.uint8).expand(shape)
    return torch.from_numpy(gguf.dequantize(values, stored.tensor_type)).reshape(shape)
