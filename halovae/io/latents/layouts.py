"""Tells the order of a file's axes from where the VAE's channels are. A layout is a word such as "CTHW"."""

from pathlib import Path

from halovae.errors import InputError
from halovae.runtime.facts import Info

AXES = "BCTHW"  # batch, channels, time, height, width

# The layouts in which programs save latents, by their number of axes. halovae writes the first of 4 and of 5.
_IMAGE_LAYOUTS = {3: ("CHW", "HWC"), 4: ("BCHW", "BHWC"), 5: (AXES, "BTHWC")}
_VIDEO_LAYOUTS = {3: ("CHW", "HWC"), 4: ("BCHW", "CTHW", "THWC"), 5: (AXES, "BTHWC", "BTCHW")}

# Channels last, a frame that is more than this many times as wide as it is high is taken for a sequence of tokens.
_WIDEST_ASPECT = 16


def own_layout(shape: tuple[int, ...]) -> str:
    """Returns the layout that halovae and ComfyUI give to latents with this many axes."""
    return _VIDEO_LAYOUTS[len(shape)][0]


def checked_layout(path: Path, shape: tuple[int, ...], stated: str) -> str:
    """Returns the layout that the user has stated, if the file can have it."""
    layout = stated.upper()
    if not set("CHW") <= set(layout) <= set(AXES) or len(set(layout)) != len(layout):
        raise InputError(f"--latent-layout takes C, H, W and perhaps B and T, in any order; found {stated!r}")
    if len(layout) != len(shape):
        raise InputError(f"--latent-layout {layout} has {len(layout)} axes, and {path} holds {shape}")
    return layout


def infer_layout(path: Path, shape: tuple[int, ...], info: Info) -> str:
    is_video = info.time_stride is not None
    usual = (_VIDEO_LAYOUTS if is_video else _IMAGE_LAYOUTS)[len(shape)]
    fitting = [layout for layout in usual if _fits(layout, shape, info)]
    if not fitting:
        _refuse_moments(path, shape, info)
        if len(shape) == len(AXES) or (len(shape) == 4 and not is_video and shape[1] > 1):
            return own_layout(shape)  # the VAE then says whose latents have that many channels
        raise InputError(
            f"{path} holds {shape}, which is not {' or '.join(usual)} with the {info.latent_channels} channels of "
            f"{info.title}; it is another VAE's latents, or a transformer's tokens, which its pipeline must unpack"
        )

    layout, *others = fitting
    is_batch_of_stills = is_video and layout == "BCHW" and shape[0] > 1
    if is_batch_of_stills and not others:
        others = ["TCHW"]  # the frames of one clip
    if others:
        raise InputError(
            f"the layout of {path} is ambiguous: {shape} could be {' or '.join([layout, *others])}; "
            "say which with --latent-layout"
        )
    return layout


def _refuse_moments(path: Path, shape: tuple[int, ...], info: Info) -> None:
    """Trainers cache the encoder's whole output. Its first half is not taken, since it may be another VAE's latents."""
    channels = shape[own_layout(shape).index("C")]
    if channels == 2 * info.latent_channels:
        raise InputError(
            f"{path} has {channels} channels, and {info.title} takes {info.latent_channels}; it is another VAE's "
            "latents, or a mean joined to its log-variance, of which you can save the first half"
        )


def _fits(layout: str, shape: tuple[int, ...], info: Info) -> bool:
    sizes = dict(zip(layout, shape, strict=True))
    if layout.endswith("C") and sizes["W"] > _WIDEST_ASPECT * sizes["H"]:
        return False
    return sizes["C"] in (info.latent_channels, info.traits.diffusion_channels)
