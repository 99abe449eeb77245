"""The records in which a VAE describes itself to its host."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PARTS, PartName, Traits


@dataclass(frozen=True)
class Info:
    """The model in a bundle."""

    family: str
    title: str
    parts: tuple[PartName, ...]
    latent_channels: int
    stride: int  # pixels for each latent row or column
    time_stride: int | None  # frames for each latent frame after the first; None for an image model
    min_side: int  # the least height and width, in pixels
    config: dict[str, Any]  # the model's, under diffusers' names where it has them
    traits: Traits
    checkpoint: str  # the SHA-256 of the weights that the bundle was exported from

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        traits = manifest.traits
        return cls(
            family=manifest.family,
            title=traits.title,
            parts=tuple(part for part in PARTS if part in manifest.parts),
            latent_channels=traits.latent_channels,
            stride=traits.stride,
            time_stride=traits.time_stride,
            min_side=traits.stride * max(part.min_side for part in manifest.parts.values()),
            config=deepcopy(manifest.config),
            traits=traits,
            checkpoint=manifest.checkpoint.sha256,
        )


@dataclass(frozen=True)
class PlanSummary:
    """What the planner chose for a request on this rank, and the memory that it predicted."""

    tiles: int
    arrangement: str  # in words, such as "4 tiles, caches on the host"
    device_bytes: int
    host_bytes: int
    chunk_length: int  # the latent frames of the longest chunk


@dataclass(frozen=True)
class Counters:
    """Totals since `load`, on this rank."""

    frames_encoded: int  # latent frames made
    frames_decoded: int  # pixel frames made
    seconds: float
    exchanges: int
    bytes_sent: int
