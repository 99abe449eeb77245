"""Finds the model of a source: that of its family, or else the source's own module, converted as it is."""

import copy
import importlib.util
import inspect
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from halovae.errors import CheckpointError, brief
from halovae.exporters.frontend.model import Converted, from_autoencoder
from halovae.models.checkpoints.checkpoint import Checkpoint, listed
from halovae.models.checkpoints.readers import DIFFUSERS_STEM, Source
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import UnknownFamilyError, from_checkpoint

log = logging.getLogger("halovae")


def model_of(source: Source, checkpoint: Checkpoint, family: str | None, overrides: Mapping[str, Any]) -> Autoencoder:
    """Returns the model of a source, which has been read as `checkpoint`."""
    if family == Converted.family:
        return _converted(source, checkpoint, overrides)
    try:
        return from_checkpoint(checkpoint, family, overrides)
    except CheckpointError as error:
        is_2d = all(tensor.ndim <= 4 for tensor in checkpoint.tensors.values())
        if family is not None or not is_2d or not has_code_of_its_own(source, checkpoint):
            raise
        refusal = error
    try:
        return _converted(source, checkpoint, overrides)
    except CheckpointError as error:
        if isinstance(refusal, UnknownFamilyError):
            raise
        raise CheckpointError(f"{refusal}. Nor can it be converted as it is: {error}") from error


def has_code_of_its_own(source: Source, checkpoint: Checkpoint) -> bool:
    """Whether it is a live module, or a folder that names a class of diffusers."""
    if isinstance(source, nn.Module):
        return not isinstance(source, Autoencoder)
    return "_class_name" in checkpoint.config and checkpoint.files[0].name.startswith(DIFFUSERS_STEM)


def _converted(source: Source, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Converted:
    if not has_code_of_its_own(source, checkpoint):
        raise CheckpointError(
            f"only a live module or a diffusers folder can be converted, and {checkpoint.name} is neither"
        )
    module = module_of(source, checkpoint, overrides)
    if not _is_autoencoder(module):
        raise CheckpointError(
            f"this {type(module).__name__} is not of a supported family, and has no `encode` and `decode` to convert; "
            "for a module that is no autoencoder, call `halovae.compile`"
        )
    if not isinstance(source, nn.Module):
        known = inspect.signature(type(module)).parameters
        if ignored := {key for key in checkpoint.config if key not in known and not key.startswith("_")}:
            raise CheckpointError(f"diffusers' {type(module).__name__} would ignore {listed(ignored)} in its config")
    log.info("converting this %s as it is", type(module).__name__)
    return from_autoencoder(module, checkpoint.config, overrides)


def _is_autoencoder(module: object) -> bool:
    return all(callable(getattr(module, method, None)) for method in ("encode", "decode"))


def module_of(source: Source, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> nn.Module:
    """Returns the source's own module, whose `encode` and `decode` give what an export with these overrides does."""
    module = source if isinstance(source, nn.Module) else _load_with_diffusers(checkpoint, overrides)
    return without_codebook(module) if overrides.get("force_not_quantize") else module


def has_codebook(module: Any) -> bool:
    """Whether its `decode` searches a codebook unless it is told not to, as VQModel's does."""
    return "force_not_quantize" in inspect.signature(module.decode).parameters


def without_codebook(module: Any) -> nn.Module:
    """Returns a VQModel that shares the weights of this one, and decodes latents as they are."""
    if not has_codebook(module):
        raise CheckpointError(f"{type(module).__name__}.decode takes no force_not_quantize; leave it out of the config")
    twin = copy.copy(module)
    twin.decode = partial(type(module).decode, twin, force_not_quantize=True)
    return twin


def _load_with_diffusers(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> nn.Module:
    """Uses only a class of the installed diffusers, and never code from the folder."""
    if importlib.util.find_spec("diffusers") is None:
        raise CheckpointError("diffusers is not installed; halovae's [diffusers] extra brings it")
    import diffusers

    class_name, weights = str(checkpoint.config["_class_name"]), checkpoint.files[0]
    kind = getattr(diffusers, class_name, None) if "Autoencoder" in class_name or class_name == "VQModel" else None
    if kind is None or not _is_autoencoder(kind):
        raise CheckpointError(
            f"diffusers {diffusers.__version__} has no autoencoder {class_name!r}, and halovae runs no code from a "
            "folder; load the module yourself, and pass that"
        )
    settings = {key: value for key, value in overrides.items() if key in inspect.signature(kind).parameters}
    *variants, suffix = weights.suffixes  # as in diffusion_pytorch_model.fp16-00001-of-00002.safetensors
    variant = variants[0].removeprefix(".").partition("-")[0] if variants else None
    files = {"variant": variant, "use_safetensors": suffix == ".safetensors", "local_files_only": True}
    try:
        module, report = kind.from_pretrained(weights.parent, output_loading_info=True, **files, **settings)
    except Exception as error:  # diffusers raises many types
        raise CheckpointError(f"diffusers cannot load {weights.parent}: {brief(error)}") from error
    if wrong := {*report["missing_keys"], *report["unexpected_keys"]}:
        raise CheckpointError(f"{weights.parent} and diffusers' {class_name} differ in {listed(wrong)}")
    return module
