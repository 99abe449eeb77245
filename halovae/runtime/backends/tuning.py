"""The choices whose best value depends on the card. `halovae bench --tune` measures them, and the cache keeps them."""

from typing import Literal

from msgspec import Struct


class BlockShape(Struct, frozen=True, forbid_unknown_fields=True):
    """How much work one program of a Triton kernel does."""

    threads: Literal[128, 256, 512] = 256
    growth: Literal[1, 2] = 1  # of each thread's elements


class Tuning(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Whatever it does not state has its default."""

    backend: str | None = None
    cuda_graphs: bool = False
    longest_chunk: Literal[1, 2, 4] | None = None  # in latent frames
    spatial_winograd: dict[str, bool] = {}  # by a convolution's inputs and outputs, such as "512-256"
    blocks: dict[str, BlockShape] = {}  # by the kernel's name


UNTUNED = Tuning()
