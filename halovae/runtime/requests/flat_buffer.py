"""Memory that serves one chunk after another, whatever their shapes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class FlatBuffer:
    """`reserve` may run out of memory, so it comes before the ranks agree. `view` takes none."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._values: Tensor | None = None

    def reserve(self, shape: Sequence[int]) -> None:
        elements = math.prod(shape)
        if self._values is None or len(self._values) < elements:
            self.release()  # first, so that the two are never held at once
            self._values = torch.empty(elements, dtype=self._dtype, device=self._device)

    def view(self, shape: Sequence[int]) -> Tensor:
        assert self._values is not None
        return self._values[: math.prod(shape)].view(*shape)

    def release(self) -> None:
        self._values = None
