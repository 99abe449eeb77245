"""Blocks that several families share. Their layers have diffusers' names."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from halovae.models.nn.layers import Causal, Chain, Conv, FrameAttention, State, state_of


@dataclass(frozen=True)
class Style:
    """A family's choice of convolution and norm."""

    conv: Callable[[int, int], Conv]  # takes the input and the output channels
    norm: Callable[[int], nn.Module]  # takes the channels
    attention: Callable[[int, nn.Module], nn.Module] = FrameAttention  # takes the channels and the norm


class Resnet(Causal):
    def __init__(self, style: Style, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = style.norm(inputs)
        self.conv1 = style.conv(inputs, outputs)
        self.norm2 = style.norm(outputs)
        self.conv2 = style.conv(outputs, outputs)
        self.conv_shortcut = Conv(inputs, outputs, filter_size=(1, 1)) if inputs != outputs else None

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        state = {}
        y, state["conv1"] = self.conv1(functional.silu(self.norm1(x)), state_of(past, "conv1"))
        # The shortcut runs between the two convolutions, so that a wider `x` need not outlive conv1's stage.
        if self.conv_shortcut is not None:
            x, _ = self.conv_shortcut(x)
        y, state["conv2"] = self.conv2(functional.silu(self.norm2(y)), state_of(past, "conv2"))
        return x + y, state


def resnets(style: Style, inputs: int, outputs: int, count: int, attention: bool = False) -> Chain:
    """Returns `count` resnets in a row, of which the first changes the width. Attention may follow each."""
    layers: dict[str, nn.Module] = {}
    for index in range(count):
        layers[str(index)] = Resnet(style, inputs if index == 0 else outputs, outputs)
        if attention:
            layers[f"attention_{index}"] = style.attention(outputs, style.norm(outputs))
    return Chain(**layers)


class Mid(Causal):
    """Two resnets at the lowest resolution, with attention between them."""

    def __init__(self, style: Style, channels: int, attention: bool = True) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Resnet(style, channels, channels) for _ in range(2))
        self.attentions = nn.Sequential()
        if attention:
            self.attentions.append(style.attention(channels, style.norm(channels)))

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        state = {}
        x, state["0"] = self.resnets[0](x, state_of(past, "0"))
        x = self.attentions(x)
        x, state["1"] = self.resnets[1](x, state_of(past, "1"))
        return x, state


def ldm_encoder(
    style: Style,
    *,
    inputs: int,
    outputs: int,
    widths: Sequence[int],
    depth: int,
    downsampler: Callable[[int, int], Conv],
    attention: bool = True,
    attention_levels: Collection[int] = (),
) -> Chain:
    """Returns the latent-diffusion encoder, with a level of `depth` resnets for each width.

    `downsampler(level, width)` makes the layer that ends each level but the last. `attention` is whether the middle has
    any, and `attention_levels` are the levels that do.
    """
    levels = []
    for level, (previous_width, width) in enumerate(pairwise([widths[0], *widths])):
        blocks = resnets(style, previous_width, width, depth, attention=level in attention_levels)
        is_last = level == len(widths) - 1
        downsamplers = None if is_last else Chain(Chain(conv=downsampler(level, width)))
        levels.append(Chain(resnets=blocks, downsamplers=downsamplers))
    return Chain(
        conv_in=style.conv(inputs, widths[0]),
        down_blocks=Chain(*levels),
        mid_block=Mid(style, widths[-1], attention),
        conv_norm_out=style.norm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=style.conv(widths[-1], outputs),
    )


def ldm_decoder(
    style: Style,
    *,
    inputs: int,
    outputs: int,
    widths: Sequence[int],
    depth: int,
    upsampler: Callable[[int, int], Causal],
    attention: bool = True,
    attention_levels: Collection[int] = (),
) -> Chain:
    """Returns the latent-diffusion decoder.

    `widths` and `depth` are stated as for the encoder: the decoder takes the widths in reverse, and has one more resnet
    in each level. `upsampler(level, width)` makes the layer that ends each level but the last.
    """
    levels = []
    for level, (previous_width, width) in enumerate(pairwise([widths[-1], *reversed(widths)])):
        blocks = resnets(style, previous_width, width, depth + 1, attention=level in attention_levels)
        is_last = level == len(widths) - 1
        upsamplers = None if is_last else Chain(upsampler(level, width))
        levels.append(Chain(resnets=blocks, upsamplers=upsamplers))
    return Chain(
        conv_in=style.conv(inputs, widths[-1]),
        mid_block=Mid(style, widths[-1], attention),
        up_blocks=Chain(*levels),
        conv_norm_out=style.norm(widths[0]),
        activation=nn.SiLU(),
        conv_out=style.conv(widths[0], outputs),
    )
