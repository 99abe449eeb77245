"""Reads a VAE's weights and config from a file, a folder, a repository on the Hugging Face hub, or a live module."""

import functools
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils import parametrize

from halovae._util.arguments import as_path, check_type
from halovae._util.files import system_reason
from halovae._util.hub import as_hub_id, hub_client
from halovae._util.tensor_files import StandIn, read_pickle, reading_tensors
from halovae.bundle.traits import PARTS
from halovae.errors import CheckpointError, brief
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.gguf_files import read_gguf

log = logging.getLogger("halovae")

Source: TypeAlias = str | os.PathLike[str] | nn.Module

_WEIGHTS_SUFFIX = re.compile(r"\.(safetensors|sft|pth|pt|ckpt|bin|gguf)$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"-\d+-of-(\d+)")
_PART_IN_NAME = re.compile(r"(?<![a-z])(encoder|decoder)(?=[^/]*$)")  # as in taesd_encoder.pth
DIFFUSERS_STEM = "diffusion_pytorch_model"
_AUTOENCODER_NAME = re.compile("autoencoder|vae", re.IGNORECASE)
_WRAPPER_KEYS = ("state_dict", "model", "module")  # training code saves its current weights under one of these

_Fetch: TypeAlias = Callable[[str], Path]  # gives the local file for a relative path in a folder or a repository


def read_checkpoint(source: Source) -> Checkpoint:
    """Reads a file, a folder, a live module, or `owner/repository[/path][@revision]` on the hub."""
    if isinstance(source, nn.Module):
        return _read_module(source)
    check_type("source", source, str | os.PathLike, "a path, a Hugging Face id, or a module such as `pipe.vae`")
    path = as_path("source", source)
    try:
        if _exists(path):
            return _read_path(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {system_reason(error)}") from error
    hub_id = as_hub_id(source)
    if hub_id is None or _WEIGHTS_SUFFIX.search(hub_id.repository):  # "folder/vae.pth" has the form of an id too
        raise CheckpointError(f"there is no checkpoint at {source}; give a file, a folder or a Hugging Face id")
    return _read_hub(*hub_id)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a byte-order mark
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, found {type(content).__name__}")
    return content


def _exists(path: Path) -> bool:
    """Returns whether a path exists. Unlike `Path.exists`, it raises if a folder on the way cannot be entered."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _read_path(path: Path) -> Checkpoint:
    if not path.is_dir():
        configs = _choose_configs(str(path), lambda name: Path(name).is_file())
        return _read_files(str(path), [path], [Path(name) for name in configs])

    names = [file.relative_to(path).as_posix() for file in _files_within(path)]
    weights = _choose_weights(names, path.joinpath, where=str(path))
    files = [path / name for name in weights]
    configs = _choose_configs(str(files[0]), lambda name: Path(name).is_file())
    if not configs and "config.json" in names:
        class_name = read_json(path / "config.json").get("_class_name")
        if class_name is None or _AUTOENCODER_NAME.search(str(class_name)):  # else it is another model's
            configs = [str(path / "config.json")]
    return _read_files(str(path), files, [Path(name) for name in configs])


def _files_within(folder: Path) -> list[Path]:
    """Returns the files of a folder and of the folders in it. `glob` would take a closed folder for an empty one."""
    files = []
    for entry in folder.iterdir():
        if not _exists(entry):  # a broken link
            continue
        if not entry.is_dir():
            files.append(entry)
            continue
        try:
            files += [inner for inner in entry.iterdir() if _exists(inner) and inner.is_file()]
        except OSError as error:
            if _AUTOENCODER_NAME.search(entry.name):
                raise
            log.warning("%s is not searched for a VAE: %s", entry, system_reason(error))
    return files


def _read_files(name: str, weights: list[Path], configs: list[Path]) -> Checkpoint:
    """Reads a file, its shards, or a file for each part. Of the configs, a later one overrides an earlier one."""
    tensors: dict[str, Tensor] = {}
    parts = [match[1] if (match := _PART_IN_NAME.search(file.name)) else None for file in weights]
    has_a_file_for_each_part = set(parts) == set(PARTS)
    for file, part in zip(weights, parts, strict=True):
        shard = _read_weight_file(file)
        has_bare_keys = has_a_file_for_each_part and not any(f"{part}." in key for key in shard.tensors)
        prefix = f"{part}." if has_bare_keys else ""
        tensors |= {prefix + key: tensor for key, tensor in shard.tensors.items()}
    config = dict(shard.config)
    for file in configs:
        config |= read_json(file)
    return replace(shard, name=name, tensors=tensors, config=config, files=tuple(weights))


def _choose_weights(names: list[str], fetch: _Fetch, where: str) -> list[str]:
    """Returns the VAE's files among the relative paths of a folder or a repository."""
    visible = [name for name in names if not Path(name).name.startswith(".")]
    weights = sorted(name for name in visible if _WEIGHTS_SUFFIX.search(name))
    if not weights:
        raise CheckpointError(f"expected one set of VAE weights in {where}, found none")

    # What marks a file as the VAE's weights, the strongest sign first.
    preferences: tuple[Callable[[str], bool], ...] = (
        lambda name: name.startswith("vae/"),
        lambda name: _is_diffusers_autoencoder(name, names, fetch),
        lambda name: "vae" in name.lower(),
        lambda name: Path(name).name.startswith(DIFFUSERS_STEM),
        lambda name: name.lower().endswith(".safetensors"),
        lambda name: not name.lower().endswith(".gguf"),
        lambda name: not re.search(r"\.(fp16|bf16)[.-]", name),
        lambda name: Path(name).stem in PARTS,  # beside the other models of a pipeline
    )
    for is_preferred in preferences:
        if _is_one_set(weights):
            break
        weights = [name for name in weights if is_preferred(name)] or weights
    if not _is_one_set(weights):
        examples = ", ".join(weights[:6])
        raise CheckpointError(f"expected one set of VAE weights in {where}, found several ({examples}); name one")
    shard_number = _SHARD_NUMBER.search(weights[0])
    if shard_number and len(weights) < int(shard_number[1]):
        raise CheckpointError(
            f"{where} is incomplete: expected {int(shard_number[1])} shards, found {len(weights)}; fetch it again"
        )
    return weights


def _is_one_set(weights: list[str]) -> bool:
    """Returns whether the names differ only in a shard's number, or in the part that each file holds."""
    return len({_PART_IN_NAME.sub("part", _SHARD_NUMBER.sub("", name)) for name in weights}) == 1


def _is_diffusers_autoencoder(weights: str, names: list[str], fetch: _Fetch) -> bool:
    """Returns whether a file has diffusers' name, and the config beside it names an autoencoder's class."""
    config = Path(weights).with_name("config.json").as_posix()
    if not Path(weights).name.startswith(DIFFUSERS_STEM) or config not in names:
        return False
    return bool(_AUTOENCODER_NAME.search(str(read_json(fetch(config)).get("_class_name"))))


def _choose_configs(weights: str, exists: Callable[[str], bool]) -> list[str]:
    """Returns the configs of a file of weights, the nearest last."""
    path = Path(weights)
    beside = [path.with_suffix(".json")]
    if path.name.startswith((DIFFUSERS_STEM, "model.")):  # under other names, a folder may hold unrelated models
        beside.append(path.parent / "config.json")
    configs = [candidate.as_posix() for candidate in beside if exists(candidate.as_posix())][:1]
    # MiniMax H3's repository states the network in `source`, and the statistics and tiles in the folder above.
    above = (path.parent.parent / "config.json").as_posix()
    if path.parent.name == "source" and exists(above):
        configs.insert(0, above)
    return configs


def _read_hub(hub_id: str, inner_path: str, revision: str | None) -> Checkpoint:
    """Reads the VAE under `inner_path` in a repository, or anywhere in it if that is empty."""
    name = f"{hub_id}/{inner_path}" if inner_path else hub_id
    with hub_client() as hub:
        try:
            info = hub.model_info(hub_id, revision=revision)
        except Exception as error:  # the hub's client raises its HTTP library's types too
            has_answered = getattr(error, "response", None) is not None
            snapshot = None if has_answered else _cached_snapshot(hub, hub_id, revision)
            if snapshot is None:
                raise _not_given(name, error) from error
            log.info("the hub is out of reach, so %s is read from its cache", name)
            return replace(_read_path(snapshot / inner_path), name=name, hub_id=name, revision=snapshot.name)

        @functools.cache
        def download(file: str) -> Path:
            try:  # by the revision's own name, under which the cache then finds it offline
                return Path(hub.hf_hub_download(hub_id, file, revision=revision))
            except Exception as error:
                raise _not_given(name, error) from error

        files = [file.rfilename for file in info.siblings] if info.siblings else []
        weights = _choose_weights([file for file in files if Path(file).is_relative_to(inner_path)], download, name)
        configs = _choose_configs(weights[0], lambda file: file in files)
        weight_paths = [download(file) for file in weights]
        config_paths = [download(file) for file in configs]
    return replace(_read_files(name, weight_paths, config_paths), hub_id=name, revision=info.sha)


def _cached_snapshot(hub: Any, hub_id: str, revision: str | None) -> Path | None:
    """Returns the repository's folder in the cache. It asks for no file, as only the VAE's have been fetched."""
    try:
        return Path(hub.snapshot_download(hub_id, revision=revision, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return None


def _not_given(name: str, error: Exception) -> CheckpointError:
    return CheckpointError(f"{name} is no local path, and the hub does not give it: {brief(error)}")


def _read_weight_file(path: Path) -> Checkpoint:
    with reading_tensors(path, CheckpointError, "a checkpoint") as form:
        if form == "safetensors":
            return _read_safetensors(path)
        if form == "gguf":
            return read_gguf(path)
        if form == "torch":
            return _read_torch(path)
    raise CheckpointError(f"{path} is not a checkpoint: it holds NumPy's arrays; give a safetensors or .pt file")


def _read_safetensors(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as archive:
        metadata = archive.metadata() or {}
        config = dict(json.loads(metadata.get("config", "{}")))
        keys = archive.keys()
        return Checkpoint(str(path), {key: archive.get_tensor(key) for key in keys}, config, metadata=metadata)


def _read_torch(path: Path) -> Checkpoint:
    content = read_pickle(path)
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{path} must hold a state dict, found {type(content).__name__}")
    tensors = _flattened(content)
    if not tensors:
        _refuse_pickled_module(content, path)

    main_prefix = ""
    while wrappers := [key for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)]:
        content = content[wrappers[0]]
        main_prefix += f"{wrappers[0]}."
    if isinstance(content, StandIn) and content.is_module:
        _refuse_pickled_module(content, path)
    return Checkpoint(str(path), tensors, main_prefix=main_prefix)


def _flattened(content: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Returns the tensors of nested dictionaries, under keys joined by dots, but for an optimiser's numbered state."""
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    is_state_dict = any("." in key for key in tensors)
    for name, value in named.items():
        if isinstance(value, Mapping) and (name in _WRAPPER_KEYS or not is_state_dict):
            tensors |= {f"{name}.{key}": tensor for key, tensor in _flattened(value).items()}
    return tensors


def _refuse_pickled_module(content: Mapping[Any, Any], path: Path) -> None:
    for value in (content, *content.values()):
        if isinstance(value, StandIn) and value.is_module:
            raise CheckpointError(
                f"{path} holds a whole module ({value.pickled_name}), and pickled code is never loaded; "
                "save the module's state_dict() instead"
            )


def _read_module(module: nn.Module) -> Checkpoint:
    """Reads a module in memory, which may be compiled or lie inside wrappers."""
    name = type(module).__name__
    tensors = {}
    for key, tensor in _effective_weights(module).items():
        if tensor.is_meta:
            raise CheckpointError(
                f"{key} of this {name} is on the meta device, as an offloaded weight is; give the checkpoint's path"
            )
        tensors[key] = tensor.detach().cpu()
    return Checkpoint(name, tensors, _config_of_vae(module))


def _effective_weights(module: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict, with what only a live layer can tell: its computed weights, and if its LoRA is merged."""
    tensors = module.state_dict()
    superseded = []
    for path, layer in module.named_modules():
        # Activation checkpointing leaves its wrapper's name out of a state dict, but not out of a layer's path.
        prefix = f"{path}.".replace("_checkpoint_wrapped_module.", "").removeprefix(".")
        if parametrize.is_parametrized(layer):
            superseded.append(f"{prefix}parametrizations.")
            for name, _ in layer.get_submodule("parametrizations").named_children():
                tensors[prefix + name] = getattr(layer, name)
        # These are the attributes of PEFT's layers, which keep their LoRA after they have merged it.
        if getattr(layer, "merged", False) and not getattr(layer, "disable_adapters", False):
            superseded.append(f"{prefix}lora_")
    return {
        key: tensor
        for key, tensor in tensors.items()
        if isinstance(tensor, Tensor) and not key.startswith(tuple(superseded))
    }


def _config_of_vae(module: nn.Module) -> Mapping[str, Any]:
    """Returns the config of the outermost module that has an encoder or a decoder, or else that of `module`."""
    autoencoders = [inner for inner in module.modules() if any(hasattr(inner, part) for part in PARTS)]
    for candidate in (*autoencoders, module):
        config = getattr(candidate, "config", None)
        if isinstance(config, Mapping):
            return config
    return {}
