"""An example of a family in a package of its own: a small causal video VAE, with strides of 2 in space and time."""

from torch import Tensor, nn

from halovae.nn import (
    Autoencoder,
    Causal,
    Chain,
    Checkpoint,
    ConfigKeys,
    Conv,
    GroupNorm,
    Settings,
    State,
    Statistics,
    Traits,
    configure,
    drop_frames,
    rearrange,
)


class SketchConfig(Statistics, frozen=True):
    width: int
    latent_channels: int
    groups: int = 4
    scaling_factor: float = 1.0


class Block(Causal):
    """Adds a convolution to its input. Its state is that convolution's."""

    def __init__(self, config: SketchConfig) -> None:
        super().__init__()
        self.norm = GroupNorm(config.groups, config.width)
        self.conv = Conv(config.width, config.width)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv(nn.functional.gelu(self.norm(x)), past)
        return x + y, state


class Up(Causal):
    """Doubles frames, rows and columns."""

    def __init__(self, config: SketchConfig) -> None:
        super().__init__()
        self.conv = Conv(config.width, 8 * config.width)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv(x, past)
        y = rearrange(y, "b (c dt dy dx) t h w -> b c (t dt) (h dy) (w dx)", dt=2, dy=2, dx=2)
        if past is None:  # a clip's first latent frame stands for one frame
            y = drop_frames(y, 1)
        return y, state


class Sketch(Autoencoder):
    family = "sketch"

    def __init__(self, config: SketchConfig) -> None:
        super().__init__(config)
        width, latents = config.width, config.latent_channels
        space = config.scaled_space(latents, config.scaling_factor, shift=None)
        self.traits = Traits("Sketch", latents, stride=2, time_stride=2, half="float16", space=space)
        self.encoder = Chain(
            stem=Conv(3, width),
            down=Conv(width, width, stride=(2, 2)),
            block=Block(config),
            head=Conv(width, 2 * latents),  # a mean and a log-variance for each channel
        )
        self.decoder = Chain(
            stem=Conv(latents, width), block=Block(config), up=Up(config), head=Conv(width, 3), bound=nn.Tanh()
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return all(checkpoint.has_tensor(key, ndim=5) for key in ("decoder.stem.weight", "decoder.up.conv.weight"))

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[SketchConfig], Checkpoint]:
        measured = {
            "width": checkpoint.size("decoder.stem.weight"),
            "latent_channels": checkpoint.size("decoder.stem.weight", axis=1),
        }
        return configure(checkpoint, SketchConfig, ConfigKeys(), measured=measured, defaults={}), checkpoint
