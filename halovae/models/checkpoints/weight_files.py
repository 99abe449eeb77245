"""Reads one file of weights, be it safetensors or torch's own format. No code is ever unpickled."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from halovae.errors import CheckpointError, brief

_WRAPPER_KEYS = ("state_dict", "model", "module")  # training code saves the weights under one of these


class WeightFile(NamedTuple):
    tensors: dict[str, Tensor]
    config: dict[str, Any]  # from the metadata of a safetensors file


def read_weight_file(path: Path) -> WeightFile:
    """Reads a file in the format that its first bytes show. The suffix is ignored, since files get renamed."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        is_safetensors = head[8:9] == b"{"  # eight bytes of length, and then a JSON object
        if is_safetensors:
            return _read_safetensors(path)
        is_zip = head.startswith(b"PK")  # torch's older format is no zip file, and cannot be mapped
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except CheckpointError:
        raise
    except Exception as error:  # the parsers raise many types for a damaged file
        if refused := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise CheckpointError(
                f"{path} holds pickled code ({refused[1]}), which is never loaded; save its tensors as safetensors"
            ) from error
        raise CheckpointError(f"{path} is damaged or not a checkpoint ({brief(error)}); fetch it again") from error
    return WeightFile(_state_dict(content, path), config={})


def _read_safetensors(path: Path) -> WeightFile:
    with safe_open(path, "pt") as archive:
        metadata = archive.metadata()
        config = dict(json.loads(metadata.get("config", "{}"))) if metadata else {}
        keys = archive.keys()
        return WeightFile({key: archive.get_tensor(key) for key in keys}, config)


def _state_dict(content: object, path: Path) -> dict[str, Tensor]:
    """Returns the tensors in what torch has loaded, from inside any wrappers."""
    while isinstance(content, Mapping):
        wrappers = [key for key in _WRAPPER_KEYS if key in content]
        if not wrappers:
            return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        content = content[wrappers[0]]
    raise CheckpointError(f"{path} must hold a state dict, found {type(content).__name__}")
