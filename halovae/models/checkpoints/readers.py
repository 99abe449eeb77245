"""Finds a VAE's weights and config in a file, a folder, a repository on the Hugging Face hub, or a live module."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor, nn

from halovae.errors import CheckpointError, brief
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.weight_files import read_weight_file

Source: TypeAlias = str | os.PathLike[str] | nn.Module

_WEIGHTS_SUFFIX = re.compile(r"\.(safetensors|sft|pth|pt|ckpt|bin)$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:/(?P<path>[^@]+))?(?:@(?P<revision>[\w./-]+))?")
_VAE_PREFIXES = ("first_stage_model.", "vae.", "module.")  # of the VAE's keys, in a file that holds more

# What marks a file as the VAE's weights, the strongest sign first. Each test takes a relative path.
_PREFERENCES: tuple[Callable[[str], bool], ...] = (
    lambda name: name.startswith("vae/"),
    lambda name: "vae" in name.lower(),
    lambda name: Path(name).name.startswith(_DIFFUSERS_STEM),
    lambda name: name.lower().endswith(".safetensors"),
    lambda name: not re.search(r"\.(fp16|bf16)[.-]", name),
)


def read_checkpoint(source: Source) -> Checkpoint:
    """Reads a file, a folder, a live module, or `owner/repository[/path][@revision]` on the hub."""
    if isinstance(source, nn.Module):
        return _read_module(source)
    path = Path(source).expanduser()
    if path.exists():
        return _read_path(path)
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    # "folder/vae.pth" has the form of an id too. It is a mistyped path if it names weights, or the folder exists.
    if match is None or _WEIGHTS_SUFFIX.search(match["id"]) or Path(path.parts[0]).is_dir():
        raise CheckpointError(f"there is no checkpoint at {source}; give a file, a folder or a Hugging Face id")
    return _read_hub(match["id"], match.groupdict(default="")["path"], match["revision"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a byte-order mark
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, found {type(content).__name__}")
    return content


def _read_module(module: nn.Module) -> Checkpoint:
    tensors = {key: tensor.detach().cpu() for key, tensor in module.state_dict().items()}
    config = getattr(module, "config", {})
    return Checkpoint(type(module).__name__, tensors, config if isinstance(config, Mapping) else {})


def _read_path(path: Path) -> Checkpoint:
    files = _weight_files_in(path) if path.is_dir() else [path]
    tensors: dict[str, Tensor] = {}
    config: dict[str, Any] = {}
    for file in files:
        shard = read_weight_file(file)
        tensors |= shard.tensors
        config = shard.config
    config |= _read_config_beside(files[0], path)
    for prefix in _VAE_PREFIXES:
        vae_tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        if vae_tensors:
            return Checkpoint(str(path), vae_tensors, config, neighbours=frozenset(tensors))
    return Checkpoint(str(path), tensors, config)


def _weight_files_in(folder: Path) -> list[Path]:
    """Returns the VAE's file or shards, from the folder itself or from one level below."""
    entries = [*folder.glob("*"), *folder.glob("*/*")]
    names = [entry.relative_to(folder).as_posix() for entry in entries if entry.is_file()]
    return [folder / name for name in _choose_weights(names, where=str(folder))]


def _read_config_beside(weights: Path, source: Path) -> dict[str, Any]:
    """Returns the JSON config that is nearest to a file of weights, or an empty one."""
    candidates = [Path(name) for name in _config_names(str(weights))]
    if source.is_dir():
        candidates.append(source / "config.json")
    for candidate in candidates:
        if candidate.is_file():
            return read_json(candidate)
    return {}


def _choose_weights(names: list[str], where: str) -> list[str]:
    """Returns the VAE's file or shards among the relative paths of a folder or a repository."""
    visible = [name for name in names if not Path(name).name.startswith(".")]
    weights = sorted(name for name in visible if _WEIGHTS_SUFFIX.search(name))
    if not weights:
        raise CheckpointError(f"expected one set of VAE weights in {where}, found none")
    for is_preferred in _PREFERENCES:
        preferred = [name for name in weights if is_preferred(name)]
        if preferred:
            weights = preferred
    sets = {_SHARD_NUMBER.sub("", name) for name in weights}
    if len(sets) > 1:
        examples = ", ".join(weights[:6])
        raise CheckpointError(f"expected one set of VAE weights in {where}, found several ({examples}); name one")
    return weights


def _config_names(weights: str) -> list[str]:
    """Returns where the config of a file of weights may be, nearest first."""
    path = Path(weights)
    candidates = [path.with_suffix(".json")]
    if path.name.startswith((_DIFFUSERS_STEM, "model.")):  # under other names, a folder may hold unrelated models
        candidates.append(path.parent / "config.json")
    if path.parent.name == "source":  # as in MiniMax H3's repository
        candidates.append(path.parent.parent / "config.json")
    return [candidate.as_posix() for candidate in candidates]


def _read_hub(hub_id: str, inner_path: str, revision: str | None) -> Checkpoint:
    """Reads the VAE under `inner_path` in a repository, or anywhere in it if that is empty."""
    import huggingface_hub

    name = f"{hub_id}/{inner_path}" if inner_path else hub_id
    try:
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            snapshot = Path(huggingface_hub.snapshot_download(hub_id, revision=revision, local_files_only=True))
            return replace(_read_path(snapshot / inner_path), name=name, hub_id=name, revision=snapshot.name)
        info = huggingface_hub.model_info(hub_id, revision=revision)
        listed = [file.rfilename for file in info.siblings] if info.siblings else []
        weights = _choose_weights([file for file in listed if Path(file).is_relative_to(inner_path)], where=name)
        configs = [file for file in _config_names(weights[0]) if file in listed]
        wanted = weights + configs[:1]
        downloaded = [Path(huggingface_hub.hf_hub_download(hub_id, file, revision=info.sha)) for file in wanted]
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's types too
        raise CheckpointError(f"{name} is no local path, and the hub does not give it: {brief(error)}") from error
    is_sharded = len(weights) > 1
    checkpoint = _read_path(downloaded[0].parent if is_sharded else downloaded[0])
    return replace(checkpoint, name=name, hub_id=name, revision=info.sha)
