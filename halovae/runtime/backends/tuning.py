"""The choices whose best value depends on the card. `halovae bench --tune` measures them, and the cache keeps them."""

import logging
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec
import torch
from msgspec import Struct

from halovae._util.devices import describe_host
from halovae._util.files import cache_folder
from halovae.bundle.folder import ENGINES, Bundle, digest, read_record, write_record
from halovae.errors import BundleError

log = logging.getLogger("halovae")

Threads: TypeAlias = Literal[128, 256, 512]

_TUNE_AGAIN = "run `halovae bench --tune` again"


class BlockShape(Struct, frozen=True, forbid_unknown_fields=True):
    """How much work one program of a Triton kernel does."""

    threads: Threads = 256
    growth: Literal[1, 2] = 1  # of each thread's elements

    def __str__(self) -> str:
        return f"{self.threads} threads" + (" with twice the elements" if self.growth == 2 else "")


class Tuning(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The choices within one backend. Whatever it does not state has its default."""

    spatial_winograd: dict[str, bool] = {}  # by a convolution's inputs and outputs, such as "512-256"
    blocks: dict[str, BlockShape] = {}  # by the kernel's name
    longest_chunk: Literal[1, 2, 4] | None = None  # in latent frames
    cuda_graphs: bool = False

    def __str__(self) -> str:
        words = [f"{'' if on else 'no '}Winograd in space at {widths}" for widths, on in self.spatial_winograd.items()]
        words += [f"{kernel} in blocks of {shape}" for kernel, shape in self.blocks.items()]
        words += [f"chunks of up to {self.longest_chunk}"] if self.longest_chunk else []
        words += ["CUDA graphs"] if self.cuda_graphs else []
        return ", ".join(words) or "the defaults"


class TunedChoices(Struct, frozen=True, forbid_unknown_fields=True):
    """What has been measured for one bundle on one card."""

    fastest: str | None = None  # None if the backends have not been compared
    by_backend: dict[str, Tuning] = {}

    def for_several_ranks(self) -> "TunedChoices":
        """Keeps the choices about single layers. The others were timed on one GPU, and all ranks must agree on them."""
        kept = {name: Tuning(tuning.spatial_winograd, tuning.blocks) for name, tuning in self.by_backend.items()}
        return TunedChoices(by_backend=kept)


UNTUNED = Tuning()
NO_CHOICES = TunedChoices()


def _folder_of(bundle: Bundle) -> Path:
    return cache_folder() / "tuning" / bundle.id[:16]


def _names(bundle: Bundle, device: torch.device) -> tuple[str, str]:
    """Returns a name for the card, and one for the versions. New engines outdate a choice as a new version does."""
    host = describe_host(device)
    builds = sorted(path.name for path in (bundle.path / ENGINES).glob("*/*.json"))
    return digest([device.type, host["hardware"]])[:12], digest([host["versions"], builds])[:12]


def keep_choices(bundle: Bundle, device: torch.device, choices: TunedChoices) -> Path:
    card, versions = _names(bundle, device)
    path = _folder_of(bundle) / f"{card}-{versions}.json"
    write_record(path, choices)
    return path


def kept_choices(bundle: Bundle, device: torch.device) -> TunedChoices:
    """Returns what the cache has for this card and these versions. A record that cannot be used is logged."""
    try:
        records = list(_folder_of(bundle).glob("*.json"))
    except (OSError, RuntimeError):  # there is no cache that can be read, or no home for one
        return NO_CHOICES
    if not records:
        return NO_CHOICES
    card, versions = _names(bundle, device)
    path = _folder_of(bundle) / f"{card}-{versions}.json"
    if path not in records:
        if any(record.name.startswith(card) for record in records):
            log.warning("the tuned choices are ignored, since they are for other versions or engines; %s", _TUNE_AGAIN)
        return NO_CHOICES
    try:
        return read_record(path, partial(msgspec.convert, type=TunedChoices), _TUNE_AGAIN)
    except BundleError as error:
        log.warning("the tuned choices are ignored: %s", error)
        return NO_CHOICES
