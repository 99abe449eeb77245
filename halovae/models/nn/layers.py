"""The layers that every family is built from.

State is explicit. A `Causal` layer takes what it returned for the previous chunk, or None at the start of a clip, and
returns its new state beside its output. Calling it once on a whole clip gives the same result as calling it on chunks.
"""

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Padding
from halovae.models.nn.ops import rearrange, traceable, widen

State: TypeAlias = Any  # None, a tensor, or a dictionary of states


class Causal(nn.Module):
    """A layer whose `forward(x, past)` returns `(y, state)`."""


class Chain(Causal):
    """Layers run in turn; the state holds an entry for each causal one."""

    def __init__(self, *numbered: nn.Module, **named: nn.Module | None) -> None:
        super().__init__()
        for name, layer in (*enumerate(numbered), *named.items()):
            if layer is not None:
                self.add_module(str(name), layer)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        state = {}
        for name, layer in self.named_children():
            if isinstance(layer, Causal):
                x, state[name] = layer(x, past and past[name])
            else:
                x = layer(x)
        return x, state


class Conv(Causal):
    """A convolution that keeps the size, or divides it by its stride.

    `kernel` and `stride` are (time, space). With stride 2 in space, only the bottom and the right are padded.
    The state is the input frames that the next chunk's first output reads. With `causal=False` the clip is padded at
    both ends, there is no state, and the clip must come whole.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, int] = (3, 3),
        stride: tuple[int, int] = (1, 1),
        *,
        space: Padding = "zeros",
        time: Literal["zeros", "replicate"] = "replicate",
        causal: bool = True,
    ) -> None:
        super().__init__()
        if not {*kernel} <= {1, 3}:
            raise ValueError(f"a kernel is 1 or 3 along each axis, got {kernel}")
        self.kernel, self.stride, self.space, self.time, self.causal = kernel, stride, space, time, causal
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel[0], kernel[1], kernel[1]))
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.kaiming_uniform_(self.weight, nonlinearity="linear")

    @property
    def margins(self) -> tuple[int, int]:
        """Lines of padding before and after, along height and along width."""
        reach = self.kernel[1] // 2
        return (reach if self.stride[1] == 1 else 0), reach

    @property
    def memory(self) -> int:
        """Frames of state."""
        return max(self.kernel[0] - self.stride[0], 0) if self.causal else 0

    def time_padding(self, frames: int) -> tuple[int, int]:
        """Frames of padding before and after a clip. A still is padded in front, whatever the mode."""
        total = self.kernel[0] - 1
        return (total, 0) if self.causal or frames == 1 else (total // 2, total // 2)

    @traceable
    def forward(self, x: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        if past is not None:
            x = torch.cat([past, x], dim=2)
        elif self.kernel[0] > 1:
            before, after = self.time_padding(x.shape[2])
            ends = (x[:, :, :1], x[:, :, -1:]) if self.time == "replicate" else (torch.zeros_like(x[:, :, :1]),) * 2
            x = torch.cat([ends[0]] * before + [x] + [ends[1]] * after, dim=2)
        state = x[:, :, -self.memory :].clone() if self.memory else None
        before, after = self.margins
        if self.space != "zeros" or before != after:
            x = functional.pad(x, (before, after) * 2 + (0, 0), "constant" if self.space == "zeros" else self.space)
            before = 0
        stride = (self.stride[0], self.stride[1], self.stride[1])
        return functional.conv3d(x, self.weight, self.bias, stride, (0, before, before)), state


class GroupNorm(nn.GroupNorm):
    """Group normalisation of each frame on its own."""

    def __init__(self, groups: int, channels: int, eps: float = 1e-6) -> None:
        super().__init__(groups, channels, eps)

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        frames = super().forward(rearrange(x, "b c t h w -> (b t) c h w"))
        return rearrange(frames, "(b t) c h w -> b c t h w", t=x.shape[2])


class PixelNorm(nn.Module):
    """Scales each pixel's channels to a root mean square of one, then by `gamma`."""

    floor = 1e-12

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels))

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        unit = functional.normalize(widen(x), dim=1, eps=self.floor).to(x.dtype)
        return unit * (self.gamma * len(self.gamma) ** 0.5)[:, None, None, None]


class FrameAttention(nn.Module):
    """One head of self-attention over the pixels of each frame, added to its input."""

    def __init__(self, channels: int, norm: nn.Module) -> None:
        super().__init__()
        self.group_norm = norm
        self.to_q, self.to_k, self.to_v = (nn.Linear(channels, channels) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(channels, channels))

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        tokens = rearrange(self.group_norm(x), "b c t h w -> (b t) 1 (h w) c")
        mixed = functional.scaled_dot_product_attention(self.to_q(tokens), self.to_k(tokens), self.to_v(tokens))
        return x + rearrange(self.to_out(mixed), "(b t) 1 (h w) c -> b c t h w", t=x.shape[2], h=x.shape[3])


class NearestUp(Causal):
    """Doubles height and width by repeating pixels, then convolves each frame."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, (1, 3))

    @traceable
    def forward(self, x: Tensor, past: None = None) -> tuple[Tensor, None]:
        return self.conv(double_size(x))


@traceable
def double_size(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=(1, 2, 2))


class ShuffleUp(Causal):
    """Doubles height and width, and multiplies frames by `rate`, by shuffling channels; then convolves."""

    def __init__(self, channels: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.upscale_conv = Conv(channels, 4 * rate * channels, (1, 1))
        self.conv = Conv(channels, channels)

    @traceable
    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        x, _ = self.upscale_conv(x)
        x = rearrange(x, "b (dy dx dt c) t h w -> b c (t dt) (h dy) (w dx)", dy=2, dx=2, dt=self.rate)
        if past is None:  # a clip's first frame stays one frame
            x = torch.cat([x[:, :, :1], x[:, :, self.rate :]], dim=2)
        return self.conv(x, past)
