"""A checkpoint in memory, the questions that families ask of it, and the renamings of keys that they share."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from halovae.bundle.traits import PARTS, PartName
from halovae.errors import CheckpointError

# Rules for `Checkpoint.renamed` that several families use.
# Early diffusers had other names for attention's projections.
OLD_ATTENTION_NAMES = (
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
)
# The latent-diffusion code had other names for levels.
LDM_LEVEL_NAMES = (
    (r"^encoder\.down\.", "encoder.down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
)
# Likewise for the middle, and for attention.
LDM_MID_NAMES = (
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.attn\.(\d+)\.", r".attentions.\1."),
    (r"(\.attentions\.\d+)\.([qkv])\.", r"\1.to_\2."),
    (r"(\.attentions\.\d+)\.proj_out\.", r"\1.to_out.0."),
    (r"(\.attentions\.\d+)\.norm\.", r"\1.group_norm."),
)
# Some code wraps each convolution in a layer that pads its input.
INNER_CONV_NAME = (r"\.conv\.(weight|bias)$", r".\1")
# Checkpoints keep these layers beside the encoder and the decoder, and the models keep them inside.
QUANT_CONV_NAMES = ((r"^quant_conv", "encoder.quant_conv"), (r"^post_quant_conv", "decoder.post_quant_conv"))


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for messages
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any] = field(default_factory=dict)
    neighbours: frozenset[str] = frozenset()  # the other keys of a file that holds more than the VAE
    hub_id: str | None = None
    revision: str | None = None
    files: tuple[Path, ...] = ()  # the files that the weights were read from
    main_prefix: str = ""  # of a trainer's current weights, in a file that may hold other states too
    metadata: Mapping[str, str] = field(default_factory=dict)  # of a safetensors file
    constants: Mapping[str, Any] = field(default_factory=dict)  # config values that the file holds as tensors
    overrides: Mapping[str, Any] = field(default_factory=dict)  # the caller's config

    @property
    def parts(self) -> tuple[PartName, ...]:
        """The parts that have weights. A quant conv that was left behind does not make a part."""
        return tuple(part for part in PARTS if self.has(rf"{part}\.(?!(post_)?quant_conv)"))

    @property
    def main_part(self) -> PartName:
        """The part by which a family knows its checkpoints: the decoder, unless there is none."""
        return "decoder" if "decoder" in self.parts else "encoder"

    def has(self, pattern: str) -> bool:
        """Returns whether any key starts with this regular expression."""
        return any(re.match(pattern, key) for key in self.tensors)

    def has_tensor(self, key: str, ndim: int) -> bool:
        return key in self.tensors and self.tensors[key].ndim == ndim

    def size(self, key: str, axis: int = 0) -> int:
        """Returns the length of a tensor along one axis."""
        tensor = self.tensors.get(key)
        if tensor is None or tensor.numel() == 0 or not -tensor.ndim <= axis < tensor.ndim:
            raise CheckpointError(f"{self.name} lacks a usable tensor {key!r}; it is incomplete or another model")
        return tensor.shape[axis]

    def numbers(self, prefix: str) -> list[int]:
        """Returns those of the numbered children of the module at `prefix` that have weights, in order."""
        pattern = re.compile(re.escape(prefix) + r"\.(\d+)\.")
        matches = [pattern.match(key) for key in self.tensors]
        return sorted({int(match[1]) for match in matches if match})

    def count(self, prefix: str) -> int:
        """Returns how many numbered children the module at `prefix` has."""
        return len(self.numbers(prefix))

    def widths(self, levels: str) -> tuple[int, ...]:
        """Returns the width of each level under the prefix `levels`, as its first resnet has it."""
        count = max(self.count(levels), 1)  # if there is no level, `size` reports the first one as missing
        return tuple(self.size(f"{levels}.{level}.resnets.0.conv1.weight") for level in range(count))

    def ldm_sizes(self, body: str = "", widths_key: str = "block_out_channels") -> dict[str, Any]:
        """Returns what shapes settle of a latent-diffusion network's config. `body` follows each part's name."""
        encoder, decoder = f"encoder.{body}", f"decoder.{body}"
        measured: dict[str, Any] = {}
        if "encoder" in self.parts:
            measured |= {
                "in_channels": self.size(f"{encoder}conv_in.weight", axis=1),
                "latent_channels": self.size(f"{encoder}conv_out.weight") // 2,
                widths_key: self.widths(f"{encoder}down_blocks"),
                "layers_per_block": self.count(f"{encoder}down_blocks.0.resnets"),
            }
        if "decoder" in self.parts:
            measured |= {
                "out_channels": self.size(f"{decoder}conv_out.weight"),
                "latent_channels": self.size(f"{decoder}conv_in.weight", axis=1),
                widths_key: self.widths(f"{decoder}up_blocks")[::-1],
                "layers_per_block": self.count(f"{decoder}up_blocks.0.resnets") - 1,
            }
        return measured

    def without_ldm_names(self) -> "Checkpoint":
        """Returns the checkpoint with diffusers' names in place of the latent-diffusion code's."""
        last_level = self.count("decoder.up") - 1

        def reverse_level(match: re.Match[str]) -> str:
            """That code numbers the decoder's levels from its output, and diffusers from its input."""
            return f"decoder.up_blocks.{last_level - int(match[1])}."

        levels = [(r"^decoder\.up\.(\d+)\.", reverse_level), *LDM_LEVEL_NAMES]
        return self.renamed([*levels, *LDM_MID_NAMES, (r"\.norm_out\.", ".conv_norm_out.")])

    def depths(self, levels: str) -> tuple[int, ...]:
        """Returns the number of resnets in each level under the prefix `levels`."""
        return tuple(self.count(f"{levels}.{level}.resnets") for level in range(self.count(levels)))

    def renamed(self, rules: Iterable[tuple[str, Any]]) -> "Checkpoint":
        """Returns a copy with each rule applied in turn to every key. A rule is (pattern, replacement) for `re.sub`."""
        names = list(self.tensors)
        for pattern, replacement in rules:
            names = [re.sub(pattern, replacement, name) for name in names]
        if len(set(names)) != len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise CheckpointError(f"{self.name} holds {duplicate!r} under two names; keep one set of keys")
        return replace(self, tensors=dict(zip(names, self.tensors.values(), strict=True)))

    def without(self, pattern: str) -> "Checkpoint":
        """Returns a copy without the keys that start with this regular expression."""
        kept = {key: tensor for key, tensor in self.tensors.items() if not re.match(pattern, key)}
        return replace(self, tensors=kept)


def listed(names: Collection[str]) -> str:
    """Returns the first three names for a message, and how many more there are."""
    text = ", ".join(sorted(names)[:3])
    return f"{text} and {len(names) - 3} more" if len(names) > 3 else text
