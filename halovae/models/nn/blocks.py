"""Blocks that several families share, under diffusers' names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from halovae.models.nn.layers import Causal, Chain, Conv, FrameAttention, State


@dataclass(frozen=True)
class Style:
    """A family's choice of convolution and norm."""

    conv: Callable[[int, int], Conv]
    norm: Callable[[int], nn.Module]


class Resnet(Causal):
    def __init__(self, style: Style, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = style.norm(inputs), style.conv(inputs, outputs)
        self.norm2, self.conv2 = style.norm(outputs), style.conv(outputs, outputs)
        self.conv_shortcut = Conv(inputs, outputs, (1, 1)) if inputs != outputs else None

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, first = self.conv1(functional.silu(self.norm1(x)), past and past["conv1"])
        if self.conv_shortcut is not None:  # here, so that the wider `x` need not outlive conv1's stage
            x, _ = self.conv_shortcut(x)
        y, second = self.conv2(functional.silu(self.norm2(y)), past and past["conv2"])
        return x + y, {"conv1": first, "conv2": second}


def resnets(style: Style, inputs: int, outputs: int, count: int) -> Chain:
    return Chain(*(Resnet(style, outputs if index else inputs, outputs) for index in range(count)))


class Mid(Causal):
    def __init__(self, style: Style, channels: int, attention: bool = True) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Resnet(style, channels, channels) for _ in range(2))
        self.attentions = nn.Sequential(*([FrameAttention(channels, style.norm(channels))] if attention else []))

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        x, first = self.resnets[0](x, past and past["0"])
        x, second = self.resnets[1](self.attentions(x), past and past["1"])
        return x, {"0": first, "1": second}


def ldm_encoder(
    style: Style,
    channels: tuple[int, int],
    widths: Sequence[int],
    depth: int,
    down: Callable[[int, int], Conv],
    attention: bool = True,
) -> Chain:
    """The latent-diffusion encoder. `down(level, width)` ends each level but the last."""
    levels = [
        Chain(
            resnets=resnets(style, before, width, depth),
            downsamplers=Chain(Chain(conv=down(level, width))) if level < len(widths) - 1 else None,
        )
        for level, (before, width) in enumerate(pairwise([widths[0], *widths]))
    ]
    return Chain(
        conv_in=style.conv(channels[0], widths[0]),
        down_blocks=Chain(*levels),
        mid_block=Mid(style, widths[-1], attention),
        conv_norm_out=style.norm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=style.conv(widths[-1], channels[1]),
    )


def ldm_decoder(
    style: Style,
    channels: tuple[int, int],
    widths: Sequence[int],
    depth: int,
    up: Callable[[int, int], Causal],
    attention: bool = True,
) -> Chain:
    """The latent-diffusion decoder, with `widths` and `depth` as the encoder has them."""
    levels = [
        Chain(
            resnets=resnets(style, before, width, depth + 1),
            upsamplers=Chain(up(level, width)) if level < len(widths) - 1 else None,
        )
        for level, (before, width) in enumerate(pairwise([widths[-1], *reversed(widths)]))
    ]
    return Chain(
        conv_in=style.conv(channels[0], widths[-1]),
        mid_block=Mid(style, widths[-1], attention),
        up_blocks=Chain(*levels),
        conv_norm_out=style.norm(widths[0]),
        activation=nn.SiLU(),
        conv_out=style.conv(widths[0], channels[1]),
    )
