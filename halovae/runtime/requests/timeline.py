"""Cutting frames that arrive in pieces of any length into the chunks that a part takes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    frames: Tensor
    more: bool  # the next chunk is already at hand


def pad_frames(x: Tensor, length: int) -> Tensor:
    """Repeat the last frame."""
    return torch.cat([x, x[:, :, -1:].expand(-1, -1, length - x.shape[2], -1, -1)], dim=2)


def extended(held: Tensor | None, piece: Tensor) -> Tensor:
    return piece if held is None or not held.shape[2] else torch.cat([held.to(piece.device), piece], dim=2)


class Timeline:
    """A causal part's: frame 0, then `step` frames at a time, with a short tail padded."""

    def __init__(self, step: int) -> None:
        self.step = step

    def cut(self, pieces: Iterable[Tensor]) -> Iterator[Cut]:
        held, length = None, 1
        for piece in pieces:
            held = extended(held, piece)
            while held.shape[2] >= length:
                chunk, held, length = held[:, :, :length], held[:, :, length:], self.step
                yield Cut(chunk, held.shape[2] >= length)
            held = held.clone()  # the caller may reuse its buffer for the next piece
        if held is not None and held.shape[2]:
            yield Cut(pad_frames(held, length), False)

    def join(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        """The output frames, from the chunks' results."""
        yield from results
