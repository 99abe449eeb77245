"""A checkpoint in memory, and the questions that families ask of it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec
from torch import Tensor

from halovae.errors import CheckpointError

Config = TypeVar("Config", bound=msgspec.Struct)

# Attention's projections as early diffusers named them.
OLD_ATTENTION_NAMES = (
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
)
# Levels as the latent-diffusion code named them.
LDM_LEVEL_NAMES = (
    (r"^encoder\.down\.", "encoder.down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
)
# Checkpoints keep these beside the encoder and the decoder; here they are inside.
QUANT_CONV_NAMES = (
    (r"^quant_conv", "encoder.quant_conv"),
    (r"^post_quant_conv", "decoder.post_quant_conv"),
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for messages
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any] = field(default_factory=dict)
    neighbours: frozenset[str] = frozenset()  # all keys of a file that holds more than the VAE
    hub_id: str | None = None
    revision: str | None = None

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, key) for key in self.tensors)

    def size(self, key: str, axis: int = 0) -> int:
        if key not in self.tensors or self.tensors[key].ndim < max(axis + 1, -axis) or not self.tensors[key].numel():
            raise CheckpointError(f"{self.name} lacks a usable tensor {key!r}; it is incomplete or another model")
        return self.tensors[key].shape[axis]

    def count(self, prefix: str) -> int:
        """How many numbered children `prefix` has."""
        pattern = re.compile(re.escape(prefix) + r"\.(\d+)\.")
        return len({match[1] for key in self.tensors if (match := pattern.match(key))})

    def widths(self, levels: str) -> tuple[int, ...]:
        """The width of each level under `levels`, read from its first resnet."""
        count = max(self.count(levels), 1)
        return tuple(self.size(f"{levels}.{level}.resnets.0.conv1.weight") for level in range(count))

    def renamed(self, rules: Iterable[tuple[str, Any]]) -> "Checkpoint":
        """Apply each (pattern, replacement) of `re.sub` in turn to every key."""
        names = list(self.tensors)
        for pattern, replacement in rules:
            names = [re.sub(pattern, replacement, name) for name in names]
        if len(set(names)) != len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise CheckpointError(f"{self.name} holds {twice!r} under two names; keep one set of keys")
        return replace(self, tensors=dict(zip(names, self.tensors.values(), strict=True)))

    def without(self, pattern: str) -> "Checkpoint":
        return replace(self, tensors={k: v for k, v in self.tensors.items() if not re.match(pattern, k)})

    def configure(self, kind: type[Config], defaults: Mapping[str, Any] | None = None, **measured: Any) -> Config:
        """A config from what shapes tell; then from the checkpoint's config, from `defaults` and from `kind`'s own."""
        stated = {key: value for key, value in self.config.items() if value is not None}
        try:
            return msgspec.convert({**(defaults or {}), **stated, **measured}, kind)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"the config of {self.name} is not usable: {error}") from error
