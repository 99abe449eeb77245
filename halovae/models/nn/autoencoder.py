"""What a family provides."""

import hashlib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from halovae.bundle.traits import PartName, Traits
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.nn.layers import State


class Autoencoder(nn.Module):
    """A VAE. A subclass in any module of this package is a family; `load_model` finds it."""

    family: ClassVar[str]
    released: ClassVar[Mapping[str, int]]  # the family's released VAEs and their latent channels

    config: Any  # a frozen msgspec.Struct, the constructor's one argument
    traits: Traits
    encoder: nn.Module
    decoder: nn.Module

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Whether the keys and shapes are this family's."""
        raise NotImplementedError

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Any, Checkpoint]:
        """The config of a recognised checkpoint, and its tensors under the model's own names."""
        raise NotImplementedError

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        """Mean and log-variance, joined along channels."""
        return self.encoder(pixels, past)

    def decode_chunk(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        return self.decoder(latents, past)

    def run_chunk(self, part: PartName, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        return self.encode_chunk(x, past) if part == "encoder" else self.decode_chunk(x, past)

    def encode(self, pixels: Tensor) -> Tensor:
        """The whole clip in one call."""
        return self.encode_chunk(pixels)[0]

    def decode(self, latents: Tensor) -> Tensor:
        """The whole clip in one call."""
        return self.decode_chunk(latents)[0]

    def run(self, part: PartName, x: Tensor) -> Tensor:
        return self.encode(x) if part == "encoder" else self.decode(x)

    def fingerprint(self) -> str:
        """A SHA-256 of the weights' names and values, the same for every lossless repack."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
        return digest.hexdigest()

    @torch.no_grad()
    def seed(self, seed: int = 0) -> Self:
        """Draw every parameter at random, biases and norms included, at a scale that keeps activations near one."""
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            parameter.normal_(generator=generator)
            if parameter.ndim > 1:
                parameter.mul_(parameter[0].numel() ** -0.5)
            else:
                parameter.mul_(0.1).add_(1.0 if name.endswith(("weight", "gamma")) else 0.0)
        return self.requires_grad_(False).eval()
