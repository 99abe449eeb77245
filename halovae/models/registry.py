"""Turns a checkpoint into a model: finds its family, builds the model, and loads the weights strictly."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.readers import Source, read_checkpoint
from halovae.models.nn.autoencoder import Autoencoder

_FAMILIES_PACKAGE = "halovae.models.families"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_KEYS_IN_A_MESSAGE = 3


def families() -> dict[str, type[Autoencoder]]:
    """Returns the class of each family by its name, in alphabetical order."""
    package = importlib.import_module(_FAMILIES_PACKAGE)
    for module in pkgutil.iter_modules(package.__path__, prefix=f"{_FAMILIES_PACKAGE}."):
        importlib.import_module(module.name)
    kinds = [kind for kind in Autoencoder.__subclasses__() if kind.__module__.startswith(f"{_FAMILIES_PACKAGE}.")]
    return {kind.family: kind for kind in sorted(kinds, key=lambda kind: kind.family)}


def load_model(source: Source, family: str | None = None, config: Mapping[str, Any] | None = None) -> Autoencoder:
    """Returns a checkpoint's eager model, in the checkpoint's own precision. `config` overrides the checkpoint's."""
    if isinstance(source, Autoencoder):
        return source
    return from_checkpoint(read_checkpoint(source), family, config)


def from_checkpoint(checkpoint: Checkpoint, family: str | None, overrides: Mapping[str, Any] | None) -> Autoencoder:
    kind = _recognise(checkpoint, family)
    if overrides:
        checkpoint = replace(checkpoint, config={**checkpoint.config, **overrides})
    try:
        config, checkpoint = kind.adapt(checkpoint)
        with torch.device("meta"):
            model = kind(config)
    except ValueError as error:
        raise CheckpointError(f"{checkpoint.name} does not fit its {kind.family} config: {error}") from error
    _check_keys(model, checkpoint)
    model.load_state_dict(_fitted_tensors(model, checkpoint), assign=True)
    return model.requires_grad_(False).eval()


def _recognise(checkpoint: Checkpoint, expected_family: str | None) -> type[Autoencoder]:
    """Returns the class of the checkpoint's family, which must be the expected one if the caller named any."""
    known = families()
    supported = "; ".join(f"{name} ({', '.join(kind.released)})" for name, kind in known.items())
    if expected_family is not None and expected_family not in known:
        raise CheckpointError(f"unknown family {expected_family!r}; the families are {supported}")
    for name, kind in known.items():
        if not kind.recognises(checkpoint):
            continue
        if expected_family is not None and expected_family != name:
            raise CheckpointError(f"{checkpoint.name} has the keys of the {name} family, not of {expected_family}")
        return kind
    raise CheckpointError(f"{checkpoint.name} is not a supported VAE; the families are {supported}")


def _check_keys(model: Autoencoder, checkpoint: Checkpoint) -> None:
    wanted, found = set(model.state_dict()), set(checkpoint.tensors)
    if wanted == found:
        return
    missing, unexpected = wanted - found, found - wanted
    problem = f"lacks {_listed(missing)}" if missing else f"has the unexpected {_listed(unexpected)}"
    raise CheckpointError(
        f"{checkpoint.name} looks like {model.traits.title} but {problem}; "
        f"it is incomplete, or not of a supported family ({', '.join(families())})"
    )


def _listed(keys: set[str]) -> str:
    text = ", ".join(sorted(keys)[:_KEYS_IN_A_MESSAGE])
    if len(keys) > _KEYS_IN_A_MESSAGE:
        text += f" and {len(keys) - _KEYS_IN_A_MESSAGE} more"
    return text


def _fitted_tensors(model: Autoencoder, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """Returns the checkpoint's tensors in the model's shapes, from which they may differ only by axes of length one."""
    fitted = {}
    for key, slot in model.state_dict().items():
        tensor = checkpoint.tensors[key]
        if tensor.squeeze().shape != slot.squeeze().shape:
            raise CheckpointError(f"{key} in {checkpoint.name} must be {list(slot.shape)}, found {list(tensor.shape)}")
        if tensor.dtype not in _FLOATS:
            raise CheckpointError(f"{key} in {checkpoint.name} is {tensor.dtype}; quantised weights are not supported")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise CheckpointError(f"{key} in {checkpoint.name} holds NaN or infinity; the checkpoint is damaged")
        fitted[key] = tensor.reshape(slot.shape)
    return fitted
