"""CogVideoX: a causal VAE whose norms span all frames of a call, and whose decoder's norms follow the latents.

So the result depends on how a clip is divided. This takes diffusers' chunks: 8 frames, or 2 latent ones, at a time.
"""

from functools import partial
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Hosts, Positive, Segments, Traits
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Statistics
from halovae.models.nn.blocks import Mid, Style, resnets
from halovae.models.nn.layers import Causal, Chain, Conv, NearestUp, State, state_of
from halovae.models.nn.segment_layers import ModulatedNorm, SegmentNorm, doubled_in_time, halved_in_time

_TIME_STRIDE = 4
_STEPS_IN_TIME = 2  # the first resamplers of each part change time too
_KEYS = ConfigKeys(
    required={
        "act_fn": ("silu", "swish"),
        "temporal_compression_ratio": (_TIME_STRIDE,),
        "use_quant_conv": (False,),
        "use_post_quant_conv": (False,),
    },
    expected={"down_block_types": ("CogVideoXDownBlock3D",), "up_block_types": ("CogVideoXUpBlock3D",)},
    harmless=("force_upcast", "sample_height", "sample_width", "sample_size"),
)


class CogVideoXConfig(Statistics, frozen=True):
    """The names are diffusers'."""

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 16
    block_out_channels: tuple[int, ...] = (128, 256, 256, 512)
    layers_per_block: int = 3
    norm_num_groups: Positive = 32
    norm_eps: AboveZero = 1e-6  # of the encoder's resnets; all other norms have 1e-6
    temporal_compression_ratio: int = _TIME_STRIDE
    scaling_factor: AboveZero | None = None  # 1.15258426 for the 2B model and 0.7 for the others, with equal shapes
    shift_factor: float | None = None
    invert_scale_latents: bool = False  # only pipelines read it


class Down(Causal):
    def __init__(self, channels: int, halves_time: bool) -> None:
        super().__init__()
        self.halves_time = halves_time
        self.conv = Conv(channels, channels, filter_size=(1, 3), stride=(1, 2))

    def forward(self, x: Tensor, past: None = None) -> tuple[Tensor, None]:
        return self.conv(halved_in_time(x) if self.halves_time else x)


def _encoder(config: CogVideoXConfig) -> Chain:
    widths, groups = config.block_out_channels, config.norm_num_groups
    style = Style(conv=Conv, norm=partial(SegmentNorm, groups, eps=config.norm_eps))
    levels = []
    for level, (previous_width, width) in enumerate(pairwise([widths[0], *widths])):
        down = Chain(Down(width, halves_time=level < _STEPS_IN_TIME)) if level < len(widths) - 1 else None
        levels.append(Chain(resnets=resnets(style, previous_width, width, config.layers_per_block), downsamplers=down))
    return Chain(
        conv_in=Conv(config.in_channels, widths[0]),
        down_blocks=Chain(*levels),
        mid_block=Mid(style, widths[-1], attention=False),
        norm_out=SegmentNorm(groups, widths[-1]),
        activation=nn.SiLU(),
        conv_out=Conv(widths[-1], 2 * config.latent_channels),
    )


class ModulatedResnet(nn.Module):
    def __init__(self, config: CogVideoXConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = ModulatedNorm(config.norm_num_groups, inputs, config.latent_channels)
        self.conv1 = Conv(inputs, outputs)
        self.norm2 = ModulatedNorm(config.norm_num_groups, outputs, config.latent_channels)
        self.conv2 = Conv(outputs, outputs)
        self.conv_shortcut = Conv(inputs, outputs, filter_size=(1, 1)) if inputs != outputs else None

    def forward(self, x: Tensor, latents: Tensor, past: State) -> tuple[Tensor, State]:
        state = {}
        y, state["conv1"] = self.conv1(functional.silu(self.norm1(x, latents)), state_of(past, "conv1"))
        if self.conv_shortcut is not None:
            x, _ = self.conv_shortcut(x)
        y, state["conv2"] = self.conv2(functional.silu(self.norm2(y, latents)), state_of(past, "conv2"))
        return x + y, state


class DecoderLevel(nn.Module):
    """Resnets, and perhaps an upsampler."""

    def __init__(
        self, config: CogVideoXConfig, inputs: int, outputs: int, depth: int, upsamples: bool, doubles_time: bool
    ) -> None:
        super().__init__()
        widths = [inputs] + [outputs] * depth
        self.resnets = nn.ModuleList(ModulatedResnet(config, *pair) for pair in pairwise(widths))
        self.upsamplers = Chain(NearestUp(outputs, outputs)) if upsamples else None
        self.doubles_time = doubles_time

    def forward(self, x: Tensor, latents: Tensor, past: State) -> tuple[Tensor, State]:
        state = {}
        for name, resnet in self.resnets.named_children():
            x, state[name] = resnet(x, latents, state_of(past, name))
        if self.upsamplers is not None:
            x, _ = self.upsamplers(x)
        if self.doubles_time:  # diffusers does this before the upsampler, which then convolves each frame twice
            x = doubled_in_time(x, but_the_first=x.shape[2] % 2 == 1)
        return x, state


class Decoder(Causal):
    def __init__(self, config: CogVideoXConfig) -> None:
        super().__init__()
        widths, depth = config.block_out_channels[::-1], config.layers_per_block + 1
        self.conv_in = Conv(config.latent_channels, widths[0])
        self.mid_block = DecoderLevel(config, widths[0], widths[0], depth=2, upsamples=False, doubles_time=False)
        self.up_blocks = nn.ModuleList(
            DecoderLevel(config, *pair, depth, upsamples=level < len(widths) - 1, doubles_time=level < _STEPS_IN_TIME)
            for level, pair in enumerate(pairwise([widths[0], *widths]))
        )
        self.norm_out = ModulatedNorm(config.norm_num_groups, widths[-1], config.latent_channels)
        self.conv_out = Conv(widths[-1], config.out_channels)

    def forward(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        state = {}
        x, state["conv_in"] = self.conv_in(latents, state_of(past, "conv_in"))
        for name, level in [("mid_block", self.mid_block), *self.up_blocks.named_children()]:
            x, state[name] = level(x, latents, state_of(past, name))
        x, state["conv_out"] = self.conv_out(functional.silu(self.norm_out(x, latents)), state_of(past, "conv_out"))
        return x, state


class CogVideoX(Autoencoder):
    family = "cogvideox"
    released = {"CogVideoX": 16}

    def __init__(self, config: CogVideoXConfig) -> None:
        super().__init__(config)
        if len(config.block_out_channels) <= _STEPS_IN_TIME:
            raise ValueError(f"block_out_channels must have at least {_STEPS_IN_TIME + 1} levels")
        self.traits = Traits(
            "CogVideoX",
            config.latent_channels,
            stride=2 ** (len(config.block_out_channels) - 1),
            time_stride=_TIME_STRIDE,
            half="float16",
            space=config.scaled_space(config.latent_channels, config.scaling_factor, config.shift_factor),
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            segments=Segments(step=2),
            hosts=Hosts(diffusers_class="AutoencoderKLCogVideoX", comfy_divides_time_otherwise=True),
        )
        self.encoder = _encoder(config)
        self.decoder = Decoder(config)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        if checkpoint.main_part == "decoder":
            has_2d_resampler = checkpoint.has_tensor("decoder.up_blocks.0.upsamplers.0.conv.weight", ndim=4)
            has_its_norm = checkpoint.has(r"decoder\.norm_out\.conv_y\.conv\.")
        else:
            has_2d_resampler = checkpoint.has_tensor("encoder.down_blocks.0.downsamplers.0.conv.weight", ndim=4)
            has_its_norm = checkpoint.has(r"encoder\.norm_out\.bias")
        is_3d = checkpoint.has_tensor(f"{checkpoint.main_part}.conv_in.conv.weight", ndim=5)
        return is_3d and has_2d_resampler and has_its_norm

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[CogVideoXConfig], Checkpoint]:
        checkpoint = checkpoint.renamed([(r"(\.conv[^.]+)\.conv\.", r"\1.")])  # a causal convolution wraps a plain one
        measured = checkpoint.ldm_sizes()
        placeholders = mirrored(measured, {"in_channels": "out_channels"})
        unused = [*placeholders, "temporal_compression_ratio", "invert_scale_latents"]
        settings = configure(
            checkpoint, CogVideoXConfig, _KEYS, measured=measured, defaults=placeholders, unused=unused
        )
        return settings, checkpoint
