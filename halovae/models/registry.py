"""From a checkpoint to a model: find the family, build it, and load it strictly."""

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

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def families() -> dict[str, type[Autoencoder]]:
    package = importlib.import_module("halovae.models.families")
    for module in pkgutil.iter_modules(package.__path__, "halovae.models.families."):
        importlib.import_module(module.name)
    kinds = [kind for kind in Autoencoder.__subclasses__() if kind.__module__.startswith("halovae.")]
    return {kind.family: kind for kind in sorted(kinds, key=lambda kind: kind.family)}


def load_model(source: Source, family: str | None = None, config: Mapping[str, Any] | None = None) -> Autoencoder:
    """The eager model of a checkpoint, in the checkpoint's own precision. `config` overrides the checkpoint's."""
    if isinstance(source, Autoencoder):
        return source
    return from_checkpoint(read_checkpoint(source), family, config)


def from_checkpoint(checkpoint: Checkpoint, family: str | None, overrides: Mapping[str, Any] | None) -> Autoencoder:
    known = families()
    supported = "; ".join(f"{name} ({', '.join(kind.released)})" for name, kind in known.items())
    if family is not None and family not in known:
        raise CheckpointError(f"unknown family {family!r}; the families are {supported}")
    kind = next((kind for kind in known.values() if kind.recognises(checkpoint)), None)
    if kind is None:
        raise CheckpointError(f"{checkpoint.name} is not a supported VAE; the families are {supported}")
    if family not in (None, kind.family):
        raise CheckpointError(f"{checkpoint.name} has the keys of the {kind.family} family, not of {family}")
    try:
        config, checkpoint = kind.adapt(replace(checkpoint, config={**checkpoint.config, **(overrides or {})}))
        with torch.device("meta"):
            model = kind(config)
    except ValueError as error:
        raise CheckpointError(f"{checkpoint.name} does not fit its {kind.family} config: {error}") from error
    model.load_state_dict(_fitted(model, checkpoint), assign=True)
    return model.requires_grad_(False).eval()


def _fitted(model: Autoencoder, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors in the model's shapes, which may differ by axes of length one only."""
    wanted = model.state_dict()
    for problem, keys in (
        ("lacks", wanted.keys() - checkpoint.tensors.keys()),
        ("has the unexpected", checkpoint.tensors.keys() - wanted.keys()),
    ):
        if keys:
            listed = ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
            raise CheckpointError(
                f"{checkpoint.name} looks like {model.traits.title} but {problem} {listed}; "
                f"it is incomplete, or not of a supported family ({', '.join(families())})"
            )
    fitted = {}
    for key, slot in wanted.items():
        tensor = checkpoint.tensors[key]
        if tensor.squeeze().shape != slot.squeeze().shape:
            raise CheckpointError(f"{key} in {checkpoint.name} must be {list(slot.shape)}, found {list(tensor.shape)}")
        if tensor.dtype not in _FLOATS:
            raise CheckpointError(f"{key} in {checkpoint.name} is {tensor.dtype}; quantised weights are not supported")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise CheckpointError(f"{key} in {checkpoint.name} holds NaN or infinity; the checkpoint is damaged")
        fitted[key] = tensor.reshape(slot.shape)
    return fitted
