"""All that a family is made of. docs/adding-a-family.md shows how they fit together."""

from halovae.errors import optional_dependencies

with optional_dependencies():
    from halovae.bundle.traits import FullVAE, Hosts, LatentSpace, Traits
    from halovae.models.checkpoints.checkpoint import Checkpoint
    from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure
    from halovae.models.nn.autoencoder import Autoencoder, Statistics
    from halovae.models.nn.blocks import Mid, Resnet, Style
    from halovae.models.nn.layers import (
        Causal,
        CausalAttention,
        Chain,
        Conv,
        FrameAttention,
        GroupNorm,
        NearestUp,
        PixelNorm,
        PixelRMSNorm,
        ShuffleUp,
        State,
        state_of,
    )
    from halovae.models.nn.ops import average, drop_frames, rearrange, repeat, widen
    from halovae.models.nn.rotary import Rotary
    from halovae.models.nn.time_attention import TimeAttention

__all__ = [
    "Autoencoder",
    "Causal",
    "CausalAttention",
    "Chain",
    "Checkpoint",
    "ConfigKeys",
    "Conv",
    "FrameAttention",
    "FullVAE",
    "GroupNorm",
    "Hosts",
    "LatentSpace",
    "Mid",
    "NearestUp",
    "PixelNorm",
    "PixelRMSNorm",
    "Resnet",
    "Rotary",
    "Settings",
    "ShuffleUp",
    "State",
    "Statistics",
    "Style",
    "TimeAttention",
    "Traits",
    "average",
    "configure",
    "drop_frames",
    "rearrange",
    "repeat",
    "state_of",
    "widen",
]
