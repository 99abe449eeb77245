"""Reading checkpoints from files, folders, the Hugging Face hub and live modules. No code is ever unpickled."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import safe_open
from torch import Tensor, nn

from halovae.errors import CheckpointError, brief
from halovae.models.checkpoints.checkpoint import Checkpoint

Source: TypeAlias = str | os.PathLike[str] | nn.Module

_WEIGHTS = re.compile(r"\.(safetensors|sft|pth|pt|ckpt|bin)$", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+")
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:/(?P<path>[^@]+))?(?:@(?P<revision>[\w./-]+))?")
_VAE_PREFIXES = ("first_stage_model.", "vae.", "module.")


def read_checkpoint(source: Source) -> Checkpoint:
    """`source` is a file, a folder, a live module, or `owner/repository[/path][@revision]` on the hub."""
    if isinstance(source, nn.Module):
        config = getattr(source, "config", {})
        tensors = {key: tensor.detach().cpu() for key, tensor in source.state_dict().items()}
        return Checkpoint(type(source).__name__, tensors, config if isinstance(config, Mapping) else {})
    path = Path(source).expanduser()
    if path.exists():
        return _read_path(path)
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if match is None or _WEIGHTS.search(match["id"]) or Path(path.parts[0]).is_dir():
        raise CheckpointError(f"there is no checkpoint at {source}; give a file, a folder or a Hugging Face id")
    return _read_hub(match["id"], match["path"], match["revision"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a byte-order mark
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, found {type(content).__name__}")
    return content


def _choose_weights(names: list[str], where: str) -> list[str]:
    """The file, or the shards, of the VAE among the relative paths of a folder or a repository."""
    weights = sorted(name for name in names if _WEIGHTS.search(name) and not Path(name).name.startswith("."))
    for narrow in (
        lambda name: name.startswith("vae/"),
        lambda name: "vae" in name.lower(),
        lambda name: Path(name).name.startswith(_DIFFUSERS_STEM),
        lambda name: name.lower().endswith(".safetensors"),
        lambda name: not re.search(r"\.(fp16|bf16)[.-]", name),
    ):
        weights = [name for name in weights if narrow(name)] or weights
    if len({_SHARD.sub("", name) for name in weights}) != 1:
        found = f"several ({', '.join(weights[:6])}); name one" if weights else "none"
        raise CheckpointError(f"expected one set of VAE weights in {where}, found {found}")
    return weights


def _config_names(weights: str) -> list[str]:
    """Where the config of a weight file may be, nearest first."""
    path = Path(weights)
    shared = [path.parent] if path.name.startswith((_DIFFUSERS_STEM, "model.")) else []
    shared += [path.parent.parent] if path.parent.name == "source" else []
    return [path.with_suffix(".json").as_posix(), *((folder / "config.json").as_posix() for folder in shared)]


def _read_path(path: Path) -> Checkpoint:
    if path.is_dir():
        found = [file for pattern in ("*", "*/*") for file in path.glob(pattern) if file.is_file()]
        names = _choose_weights([file.relative_to(path).as_posix() for file in found], str(path))
        files = [path / name for name in names]
    else:
        files = [path]
    tensors: dict[str, Tensor] = {}
    config: dict[str, Any] = {}
    for file in files:
        more, config = _read_file(file)
        tensors |= more
    candidates = [*map(Path, _config_names(str(files[0]))), *([path / "config.json"] if path.is_dir() else [])]
    config |= next((read_json(candidate) for candidate in candidates if candidate.is_file()), {})
    for prefix in _VAE_PREFIXES:
        if inner := {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}:
            return Checkpoint(str(path), inner, config, frozenset(tensors))
    return Checkpoint(str(path), tensors, config)


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file, and the config in its metadata. The content decides the format, not the name."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if head[8:9] == b"{":
            with safe_open(path, "pt") as archive:
                config = json.loads((archive.metadata() or {}).get("config", "{}"))
                return {key: archive.get_tensor(key) for key in archive.keys()}, dict(config)  # noqa: SIM118
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=head.startswith(b"PK"))
    except CheckpointError:
        raise
    except Exception as error:  # the parsers raise many types for a damaged file
        if refused := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise CheckpointError(
                f"{path} holds pickled code ({refused[1]}), which is never loaded; save its tensors as safetensors"
            ) from error
        raise CheckpointError(f"{path} is damaged or not a checkpoint ({brief(error)}); fetch it again") from error
    while isinstance(content, Mapping) and (wrappers := [k for k in ("state_dict", "model", "module") if k in content]):
        content = content[wrappers[0]]
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{path} must hold a state dict, found {type(content).__name__}")
    return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}, {}


def _read_hub(hub_id: str, inner: str | None, revision: str | None) -> Checkpoint:
    import huggingface_hub

    name = f"{hub_id}/{inner}" if inner else hub_id
    try:
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            cached = Path(huggingface_hub.snapshot_download(hub_id, revision=revision, local_files_only=True))
            return replace(_read_path(cached / (inner or "")), name=name, hub_id=name, revision=cached.name)
        info = huggingface_hub.model_info(hub_id, revision=revision)
        listed = [file.rfilename for file in info.siblings or ()]
        weights = _choose_weights([file for file in listed if Path(file).is_relative_to(inner or "")], name)
        configs = [file for file in _config_names(weights[0]) if file in listed][:1]
        paths = [Path(huggingface_hub.hf_hub_download(hub_id, file, revision=info.sha)) for file in weights + configs]
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's types too
        raise CheckpointError(f"{name} is no local path, and the hub does not give it: {brief(error)}") from error
    checkpoint = _read_path(paths[0] if len(weights) == 1 else paths[0].parent)
    return replace(checkpoint, name=name, hub_id=name, revision=info.sha)
