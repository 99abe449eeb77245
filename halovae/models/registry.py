"""Knows the families, and turns a checkpoint into a model: finds its family, and loads the weights strictly.

The families are halovae's own, those of installed packages, and registered ones.
"""

import importlib
import logging
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch

from halovae._util.arguments import check_type, wrong_argument
from halovae.bundle.traits import PARTS
from halovae.errors import FAMILY_GUIDE, CheckpointError, InputError, brief
from halovae.models.checkpoints.checkpoint import Checkpoint, listed
from halovae.models.checkpoints.locating import describe_unknown, locate_vae
from halovae.models.checkpoints.plain_weights import with_plain_names, with_plain_weights
from halovae.models.checkpoints.readers import Source, read_checkpoint
from halovae.models.nn.autoencoder import Autoencoder

log = logging.getLogger("halovae")

ENTRY_POINT_GROUP = "halovae.families"

Family = TypeVar("Family", bound=type[Autoencoder])

_OWN_PACKAGE = "halovae.models.families"
_NAME = re.compile(r"\w[\w.-]*")  # it becomes part of a folder's name
_registered: dict[str, type[Autoencoder]] = {}


class UnknownFamilyError(CheckpointError):
    """No family recognises a checkpoint."""


def register(family: Family) -> Family:
    """Makes a subclass of `halovae.nn.Autoencoder` known to all that reads checkpoints. It can decorate the class."""
    if not isinstance(family, type) or not issubclass(family, Autoencoder):
        raise wrong_argument("family", "a subclass of halovae.nn.Autoencoder", family)
    name = getattr(family, "family", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(
            f"{_path_of(family)} must set `family` to a name of letters, digits, dots and dashes, found {name!r}"
        )
    for method in ("recognises", "adapt"):
        if getattr(family, method).__func__ is getattr(Autoencoder, method).__func__:
            raise InputError(f"{_path_of(family)} must define the class method `{method}`")
    rival = _own_and_registered().get(name)
    if rival is not None and _path_of(rival) != _path_of(family):  # a notebook may define one class again and again
        raise InputError(f"{_path_of(family)} cannot take the name {name!r}, which {_path_of(rival)} has")
    _registered[name] = family
    return family


def families() -> dict[str, type[Autoencoder]]:
    """Returns the class of each family by its name, in alphabetical order."""
    _register_installed()
    return dict(sorted(_own_and_registered().items()))


@cache
def built_in_families() -> tuple[type[Autoencoder], ...]:
    """Returns each direct subclass of Autoencoder in halovae's own folder of families, in alphabetical order."""
    package = importlib.import_module(_OWN_PACKAGE)
    for module in pkgutil.iter_modules(package.__path__, prefix=f"{_OWN_PACKAGE}."):
        importlib.import_module(module.name)
    kinds = [kind for kind in Autoencoder.__subclasses__() if kind.__module__.startswith(f"{_OWN_PACKAGE}.")]
    return tuple(sorted(kinds, key=lambda kind: kind.family))


def _own_and_registered() -> dict[str, type[Autoencoder]]:
    return {kind.family: kind for kind in built_in_families()} | _registered


@cache
def _register_installed() -> None:
    """Registers the families of installed packages. A broken one gets a warning, and stops no other."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            register(entry.load())
        except Exception as error:  # it is anybody's code
            log.warning("the installed family %s (%s) cannot be used: %s", entry.name, entry.value, brief(error))


def _path_of(family: type) -> str:
    return f"{family.__module__}.{family.__qualname__}"


def load_model(source: Source, family: str | None = None, config: Mapping[str, Any] | None = None) -> Autoencoder:
    """Returns a checkpoint's eager model, in the checkpoint's own precision. `config` overrides the checkpoint's."""
    check_type("family", family, str | None, "a family's name")
    check_type("config", config, Mapping | None, "a dictionary")
    if isinstance(source, Autoencoder):
        return source
    return from_checkpoint(read_checkpoint(source), family, config)


def from_checkpoint(checkpoint: Checkpoint, family: str | None, overrides: Mapping[str, Any] | None) -> Autoencoder:
    """Returns the model of the VAE in a checkpoint, with the parts that it has weights for."""
    kind, checkpoint = recognise(checkpoint, family)
    checkpoint = replace(with_plain_weights(checkpoint), overrides=overrides or checkpoint.overrides)
    try:
        settings, checkpoint = kind.adapt(checkpoint)
        model = kind.without_weights(settings.config, checkpoint.parts)
    except ValueError as error:
        raise CheckpointError(
            f"{checkpoint.name} does not fit its {kind.family} config: {error}; correct the config with --config"
        ) from error
    for part in PARTS:
        if part not in model.parts:
            checkpoint = checkpoint.without(rf"{part}\.")  # at most its quant conv is there
    _check_keys(model, checkpoint)
    _check_statistics(model, checkpoint)
    model.load_state_dict(_fitted_tensors(model, checkpoint), assign=True)
    model.assumed, model.doubts = settings.assumed, settings.doubts
    return model.requires_grad_(False).eval()


def recognise(checkpoint: Checkpoint, expected_family: str | None = None) -> tuple[type[Autoencoder], Checkpoint]:
    """Returns the family of the checkpoint's VAE, which must be the expected one if any, and that VAE's weights."""
    known = families()
    supported = "; ".join(
        f"{name} ({', '.join(kind.released)})" if kind.released else name for name, kind in known.items()
    )
    if expected_family is not None and expected_family not in known:
        raise CheckpointError(f"unknown family {expected_family!r}; the families are {supported}")

    def families_of(candidate: Checkpoint) -> list[str]:
        plain = with_plain_names(candidate)
        return [name for name, kind in known.items() if kind.recognises(plain)]

    vae = locate_vae(checkpoint, lambda candidate: bool(families_of(candidate)))
    if vae is None:
        raise UnknownFamilyError(
            f"{describe_unknown(checkpoint)}; the families are {supported}. To add one, see {FAMILY_GUIDE}"
        )
    names = families_of(vae)
    if expected_family is None and len(names) > 1:
        raise CheckpointError(
            f"{checkpoint.name} has the keys of several families ({', '.join(names)}); "
            "choose one with --family (family= in Python)"
        )
    if expected_family is not None and expected_family not in names:
        raise CheckpointError(
            f"{checkpoint.name} has the keys of the {' or '.join(names)} family, not of {expected_family}"
        )
    return known[expected_family or names[0]], vae


def _check_keys(model: Autoencoder, checkpoint: Checkpoint) -> None:
    wanted, found = set(model.state_dict()), set(checkpoint.tensors)
    if wanted == found:
        return
    missing, unexpected = wanted - found, found - wanted
    problem = f"lacks {listed(missing)}" if missing else f"has the unexpected {listed(unexpected)}"
    raise CheckpointError(
        f"{checkpoint.name} looks like {model.traits.title} but {problem}; "
        f"it is incomplete, or not of a supported family ({', '.join(families())}). To add one, see {FAMILY_GUIDE}"
    )


def _check_statistics(model: Autoencoder, checkpoint: Checkpoint) -> None:
    traits = model.traits
    for key, values in {"pixel_mean": traits.pixel_mean, "pixel_std": traits.pixel_std}.items():
        is_stated = getattr(model.config, key, None) is not None
        if is_stated and len(values) not in (1, traits.pixel_channels[0]):
            raise CheckpointError(
                f"{key} for {checkpoint.name} must have 1 or {traits.pixel_channels[0]} values, found {len(values)}"
            )
    # This is no error, because diffusers gives a fine-tune of any width the released VAE's statistics.
    lengths = [len(getattr(model.config, key, None) or ()) for key in ("latents_mean", "latents_std")]
    if traits.space is None and any(lengths) and set(lengths) != {traits.latent_channels}:
        log.warning(
            "latents_mean and latents_std for %s must have %d values each, found %d and %d; "
            "its latent scale is unknown until --config gives them",
            checkpoint.name,
            traits.latent_channels,
            *lengths,
        )


def _fitted_tensors(model: Autoencoder, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """Returns the checkpoint's tensors in the model's shapes, from which they may differ only by axes of length one."""
    fitted = {}
    for key, slot in model.state_dict().items():
        tensor = checkpoint.tensors[key]
        if tensor.squeeze().shape != slot.squeeze().shape:
            raise CheckpointError(f"{key} in {checkpoint.name} must be {list(slot.shape)}, found {list(tensor.shape)}")
        if not tensor.is_floating_point():
            raise CheckpointError(f"{key} in {checkpoint.name} is {tensor.dtype}; quantised weights are not supported")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise CheckpointError(f"{key} in {checkpoint.name} holds NaN or infinity; the checkpoint is damaged")
        fitted[key] = tensor.reshape(slot.shape).contiguous()
    return fitted
