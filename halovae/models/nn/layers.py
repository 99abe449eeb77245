"""The layers that every family is built from.

State is explicit. A `Causal` layer takes what it returned for the previous chunk, or None at the start of a clip, and
returns its new state beside its output. Calling it once on a clip gives the same result as calling it on each chunk.
The exception is a convolution that is centred in time, which only a bundle can run in chunks.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Padding
from halovae.models.nn.ops import rearrange, traceable, widen

State: TypeAlias = Any  # None, a tensor, or a dictionary of states


def state_of(past: State, name: str) -> State:
    """Returns one child's entry in its parent's state, or None at the start of a clip."""
    return None if past is None else past[name]


class TimeSpace(NamedTuple):
    """A size or a stride: one number along time, and one for both height and width."""

    time: int
    space: int


class Margins(NamedTuple):
    """The lines of padding around a frame, in ONNX's order."""

    top: int
    left: int
    bottom: int
    right: int


NO_MARGINS = Margins(0, 0, 0, 0)


class Causal(nn.Module):
    """A layer whose `forward(x, past)` returns `(y, state)`."""


class Chain(Causal):
    """Runs layers in turn, and leaves out those that are None. Its state holds an entry for each causal layer."""

    def __init__(self, *numbered: nn.Module, **named: nn.Module | None) -> None:
        super().__init__()
        layers = {str(index): layer for index, layer in enumerate(numbered)} | named
        for name, layer in layers.items():
            if layer is not None:
                self.add_module(name, layer)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        state = {}
        for name, layer in self.named_children():
            if isinstance(layer, Causal):
                x, state[name] = layer(x, state_of(past, name))
            else:
                x = layer(x)
        return x, state


class Conv(Causal):
    """A convolution that keeps the size, or divides it by its stride.

    `filter_size` and `stride` are (time, space), and `space` and `time` say what the padding holds. With stride 2 in
    space, only the bottom and the right are padded, unless it is to `pad_all_sides` as torch's `padding=1` does.

    A filter of one frame may have `groups` and a `dilation`. One that is given its `margins` may be of any size, which
    can be (time, rows, columns).

    The state is the input frames that the next chunk's first output reads. With `causal=False` the clip is padded at
    both ends, there is no state, and the clip must come in one chunk. The exporter makes a delay line of such layers.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        filter_size: tuple[int, int] | tuple[int, int, int] = (3, 3),
        stride: tuple[int, int] = (1, 1),
        *,
        space: Padding = "zeros",
        time: Literal["zeros", "replicate"] = "replicate",
        causal: bool = True,
        bias: bool = True,
        pad_all_sides: bool = False,
        groups: int = 1,
        dilation: int = 1,
        margins: Margins | None = None,
    ) -> None:
        super().__init__()
        taps, rows, columns = filter_size[0], filter_size[1], filter_size[-1]
        if taps not in ((1, 2, 3) if causal else (1, 3)):
            raise ValueError(f"a filter has 1 or 3 frames, or 2 if it is causal, got {filter_size}")
        if taps > 1 and (groups, dilation) != (1, 1):
            raise ValueError(f"only a filter of one frame may have groups or a dilation, got {filter_size}")
        if margins is None:
            if rows != columns or rows % 2 == 0:
                raise ValueError(f"a filter without `margins` is a square with an odd side, got {filter_size}")
            reach = dilation * (rows // 2)
            before = reach if stride[1] == 1 or pad_all_sides else 0
            margins = Margins(before, before, reach, reach)
        self.filter_size = TimeSpace(taps, max(rows, columns))
        self.stride = TimeSpace(*stride)
        self.space_mode = space
        self.time_mode = time
        self.causal = causal
        self.groups, self.dilation, self.margins = groups, dilation, margins
        self.weight = nn.Parameter(torch.empty(outputs, inputs // groups, taps, rows, columns))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        nn.init.kaiming_uniform_(self.weight, nonlinearity="linear")

    @property
    def looks_ahead(self) -> bool:
        """Whether an output frame depends on a later input frame."""
        return not self.causal and self.filter_size.time > 1

    @property
    def history_frames(self) -> int:
        """The number of frames in the state."""
        if not self.causal:
            return 0
        return max(self.filter_size.time - self.stride.time, 0)

    def time_padding(self, frames: int) -> tuple[int, int]:
        """Returns the frames of padding before and after a clip. A still is padded in front, even if not causal."""
        total = self.filter_size.time - 1
        if self.causal or frames == 1:
            return total, 0
        return total // 2, total // 2

    @traceable
    def forward(self, x: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        if past is not None:
            x = torch.cat([past, x], dim=2)
        elif self.filter_size.time > 1:
            x = self._padded_in_time(x)
        state = x[:, :, -self.history_frames :].clone() if self.history_frames else None

        top, left, bottom, right = self.margins
        if self.space_mode == "zeros" and (top, left) == (bottom, right):  # all that conv3d can add by itself
            padding = (0, top, left)
        else:
            mode = "constant" if self.space_mode == "zeros" else self.space_mode
            x = functional.pad(x, (left, right, top, bottom, 0, 0), mode)
            padding = (0, 0, 0)
        stride = (self.stride.time, self.stride.space, self.stride.space)
        dilation = (1, self.dilation, self.dilation)
        return functional.conv3d(x, self.weight, self.bias, stride, padding, dilation, self.groups), state

    def _padded_in_time(self, x: Tensor) -> Tensor:
        before, after = self.time_padding(x.shape[2])
        if self.time_mode == "replicate":
            leading, trailing = x[:, :, :1], x[:, :, -1:]
        else:
            leading = trailing = torch.zeros_like(x[:, :, :1])
        return torch.cat([leading] * before + [x] + [trailing] * after, dim=2)


class Skip(nn.Module):
    """Passes on a tensor that goes around a part's first or last convolution. Export may have it change the scale."""

    factor = 1.0

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        return x[:] if self.factor == 1 else x * self.factor


class GroupNorm(nn.GroupNorm):
    """Normalises the groups of each frame on its own."""

    def __init__(self, groups: int, channels: int, eps: float = 1e-6) -> None:
        super().__init__(groups, channels, eps)

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        frames = super().forward(rearrange(x, "b c t h w -> (b t) c h w"))
        return rearrange(frames, "(b t) c h w -> b c t h w", t=x.shape[2])


class PixelNorm(nn.Module):
    """Scales each pixel's channels to a root mean square of one, then by `gamma`."""

    min_length = 1e-12  # a pixel's vector of channels is divided by its length, or by this if that is shorter

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels))

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        unit = functional.normalize(widen(x), dim=1, eps=self.min_length).to(x.dtype)
        gain = self.gamma * len(self.gamma) ** 0.5  # a unit vector's root mean square is 1 / sqrt(channels)
        return unit * gain[:, None, None, None]


class PixelRMSNorm(nn.Module):
    """Divides each pixel by the root of `eps` plus its channels' mean square. It has no weights.

    A call may give a `gain` and a `shift` for each channel, as (1, channels).
    """

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    @traceable
    def forward(self, x: Tensor, gain: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        wide = widen(x)
        y = wide * torch.rsqrt(wide.square().mean(dim=1, keepdim=True) + self.eps)
        if gain is not None:
            y = y * gain[:, :, None, None, None]
        if shift is not None:
            y = y + shift[:, :, None, None, None]
        return y.to(x.dtype)


class PixelAttention(nn.Module):
    """The weights of one head of self-attention among pixels."""

    def __init__(self, channels: int, norm: nn.Module) -> None:
        super().__init__()
        self.group_norm = norm
        self.to_q = nn.Linear(channels, channels)
        self.to_k = nn.Linear(channels, channels)
        self.to_v = nn.Linear(channels, channels)
        self.to_out = nn.Sequential(nn.Linear(channels, channels))


class FrameAttention(PixelAttention):
    """Applies one head of self-attention to the pixels of each frame, and adds the result to its input."""

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        tokens = rearrange(self.group_norm(x), "b c t h w -> (b t) 1 (h w) c")
        mixed = functional.scaled_dot_product_attention(self.to_q(tokens), self.to_k(tokens), self.to_v(tokens))
        return x + rearrange(self.to_out(mixed), "(b t) 1 (h w) c -> b c t h w", t=x.shape[2], h=x.shape[3])


class CausalAttention(PixelAttention, Causal):
    """Lets each frame's pixels attend to those of that frame and of all earlier ones, and adds the result to its input.

    The state is all normalised frames so far, so the model's traits must state `max_latent_frames`.
    """

    @traceable
    def forward(self, x: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        own = rearrange(self.group_norm(x), "b c t h w -> b t (h w) c")
        seen = own if past is None else torch.cat([past, own], dim=1)
        keys, values = self.to_k(seen), self.to_v(seen)
        frames_before = seen.shape[1] - own.shape[1]
        mixed = []
        for count, queries in enumerate(self.to_q(own).unbind(1), start=frames_before + 1):
            visible = [tensor[:, :count].flatten(1, 2) for tensor in (keys, values)]
            mixed.append(functional.scaled_dot_product_attention(queries, *visible))
        return x + rearrange(self.to_out(torch.stack(mixed, dim=1)), "b t (h w) c -> b c t h w", h=x.shape[3]), seen


class NearestUp(Causal):
    """Doubles height and width by repeating pixels, then convolves each frame."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, filter_size=(1, 3), bias=bias)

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
        self.upscale_conv = Conv(channels, 4 * rate * channels, filter_size=(1, 1))
        self.conv = Conv(channels, channels)

    @traceable
    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        x, _ = self.upscale_conv(x)
        x = rearrange(x, "b (dy dx dt c) t h w -> b c (t dt) (h dy) (w dx)", dy=2, dx=2, dt=self.rate)
        if past is None:  # a clip's first frame stays one frame
            x = torch.cat([x[:, :, :1], x[:, :, self.rate :]], dim=2)
        return self.conv(x, past)
