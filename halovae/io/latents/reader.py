"""Reads latent files, a few frames at a time: finds the latents in a file, and tells the order of their axes."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from halovae._util.tensor_files import StandIn, read_pickle, reading_tensors
from halovae.bundle.dtypes import dtype_name
from halovae.errors import InputError
from halovae.io.latents import comfy
from halovae.io.latents.formats import FORMAT, LATENTS_KEY, METADATA_KEY, SUFFIXES, TIMESTAMPS_KEY, Provenance
from halovae.runtime.vae import Info

# The names that programs give to latents, as patterns. An earlier one is preferred.
_NAMES = (
    LATENTS_KEY,
    comfy.LATENTS_KEY,
    "samples",
    "latent",
    r"latents_\d+(x\d+)+(_\w+)?",  # kohya's trainers add the size, and perhaps the type
    "video_latents?",
    "video",
)
_NAMES_IN_A_MESSAGE = 8
_DEEPEST_NESTING = 4  # of the dictionaries and lists around the latents in a .pt

# A layout is a word such as "CTHW", which gives the order of a file's axes.
AXES = "BCTHW"  # batch, channels, time, height, width

# The layouts in which programs save latents, by their number of axes. halovae writes the first of 4 and of 5.
_IMAGE_LAYOUTS = {3: ("CHW", "HWC"), 4: ("BCHW", "BHWC"), 5: (AXES, "BTHWC")}
_VIDEO_LAYOUTS = {3: ("CHW", "HWC"), 4: ("BCHW", "CTHW", "THWC"), 5: (AXES, "BTHWC", "BTCHW")}

# Channels last, a frame that is more than this many times as wide as it is high is taken for a sequence of tokens.
_WIDEST_ASPECT = 16


@dataclass(frozen=True)
class StoredLatents:
    shape: tuple[int, ...]
    # Where it can, this maps the file anew. The memory of a mapping that stayed open would grow with the clip.
    open_values: Callable[[], Tensor | np.ndarray]
    provenance: Provenance | None = None
    is_comfy: bool = False
    scale: float = 1.0  # the file holds the latents times this
    timestamps: np.ndarray | None = None  # as halovae.io.timing describes them

    def read(self, index: tuple[slice, ...]) -> Tensor:
        """Returns a float32 copy of the part that `index` selects."""
        values = self.open_values().reshape(self.shape)[index]
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(np.array(values, dtype=np.float32))
        return values.float() / self.scale


def open_latents(path: Path) -> StoredLatents:
    """Finds the latents in a file of any format, and leaves their axes in the order in which they were saved."""
    openers = {"safetensors": _open_safetensors, "npy": _open_npy, "npz": _open_npz, "torch": _open_pt}
    with reading_tensors(path, InputError, f"a latent file, such as {', '.join(SUFFIXES)}") as form:
        if form not in openers:
            raise InputError(f"{path} is a GGUF file, which holds a model's weights; give a latent file")
        return openers[form](path)


def _open_safetensors(path: Path) -> StoredLatents:
    with safe_open(path, "pt") as file:
        names = file.keys()
        name = _choose_name(path, names, lambda name: len(file.get_slice(name).get_shape()))
        provenance = _parse_provenance(path, file.metadata())
        timestamps = None
        if provenance is not None and TIMESTAMPS_KEY in names:
            timestamps = _checked_timestamps(path, file.get_tensor(TIMESTAMPS_KEY), provenance.frames)

    def open_values() -> Tensor:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    is_comfy = name == comfy.LATENTS_KEY
    scale = comfy.SCALE_WITHOUT_MARKER if is_comfy and comfy.MARKER_KEY not in names else 1.0
    return StoredLatents(_checked_shape(path, open_values()), open_values, provenance, is_comfy, scale, timestamps)


def _checked_timestamps(path: Path, stamps: Tensor, frames: int) -> np.ndarray:
    is_list = stamps.dtype == torch.int64 and stamps.shape == (frames + 1,)
    if not is_list or stamps[0] != 0 or (stamps[1:] <= stamps[:-1]).any():
        raise InputError(
            f"the timestamps of {path} must be {frames + 1} int64 values that rise from 0, one for each frame and one "
            "for the end; encode the clip again"
        )
    return stamps.numpy()


def _parse_provenance(path: Path, metadata: dict[str, str] | None) -> Provenance | None:
    if metadata is None or METADATA_KEY not in metadata:
        return None
    text = metadata[METADATA_KEY]
    version = json.loads(text)["format"]  # checked first, since a later format may have other fields
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this halovae reads up to {FORMAT}; upgrade halovae")
    return msgspec.json.decode(text, type=Provenance)


def _open_npy(path: Path) -> StoredLatents:
    def open_values() -> np.ndarray:
        return np.load(path, mmap_mode="r", allow_pickle=False)

    return StoredLatents(_checked_shape(path, open_values()), open_values)


def _open_npz(path: Path) -> StoredLatents:
    with np.load(path, allow_pickle=False) as archive:
        array = archive[_choose_name(path, archive.files, lambda name: archive[name].ndim)]
    return StoredLatents(_checked_shape(path, array), lambda: array)


def _open_pt(path: Path) -> StoredLatents:
    content = read_pickle(path)
    for _ in range(_DEEPEST_NESTING):
        if isinstance(content, StandIn) and not content:
            raise InputError(
                f"{path} must hold latents as a tensor, found a pickled {content.pickled_name}, which is never loaded"
            )
        if isinstance(content, dict | list | tuple):
            content = _choose_entry(path, content)
    if not isinstance(content, Tensor):
        raise InputError(f"{path} must hold latents as a tensor, found {type(content).__name__}")
    tensor = content.detach().to_dense()
    return StoredLatents(_checked_shape(path, tensor), lambda: tensor)


def _choose_entry(path: Path, container: dict | list | tuple) -> object:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    entries = {str(name): value for name, value in items}
    axes = {name: getattr(value, "ndim", 0) for name, value in entries.items()}
    # An object that was not loaded, such as NumPy's array, could be the latents just as well as any tensor.
    axes |= {name: max(axes.values()) for name, value in entries.items() if isinstance(value, StandIn)}
    return entries[_choose_name(path, entries, axes.__getitem__)]


def _choose_name(path: Path, names: Collection[str], count_axes: Callable[[str], int]) -> str:
    """Returns the name of the latents: a usual one, or else that of the one entry with the most axes."""
    for pattern in _NAMES:
        candidates = [name for name in names if re.fullmatch(pattern, name)]
        if candidates:
            break
    else:
        axes = {name: count_axes(name) for name in names}
        most_axes = max(axes.values(), default=0)
        candidates = [name for name in names if axes[name] == most_axes]
    if len(candidates) != 1:
        raise InputError(
            f"{path} must hold one tensor of latents, or one named {LATENTS_KEY!r}; "
            f"found {len(candidates)} that could be it: {candidates[:_NAMES_IN_A_MESSAGE]}"
        )
    return candidates[0]


def _checked_shape(path: Path, values: Tensor | np.ndarray) -> tuple[int, ...]:
    is_float = values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind == "f"
    if not is_float:
        raise InputError(f"{path} must hold floating-point latents, found {dtype_name(values.dtype)}")
    return tuple(values.shape)


@dataclass(frozen=True)
class LatentFile:
    """A file's latents, seen as (B, C, T, H, W) whatever their own layout."""

    stored: StoredLatents
    layout: str

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = dict(zip(self.layout, self.stored.shape, strict=True))
        return tuple(sizes.get(axis, 1) for axis in AXES)

    def read(self, items_at_once: int, frames_at_once: int) -> Iterator[Tensor]:
        """Reads some frames of some batch items at a time, as float32 (B, C, T, H, W)."""
        batch, channels, frames, height, width = self.shape
        order = [self.layout.index(axis) for axis in AXES if axis in self.layout]
        for item in range(0, batch, items_at_once):
            for frame in range(0, frames, frames_at_once):
                selection = {"B": slice(item, item + items_at_once), "T": slice(frame, frame + frames_at_once)}
                values = self.stored.read(tuple(selection.get(axis, slice(None)) for axis in self.layout))
                items = min(items_at_once, batch - item)
                yield values.permute(order).reshape(items, channels, -1, height, width).contiguous()


def read_latents(path: Path, info: Info, layout: str | None = None) -> LatentFile:
    """Opens a file of latents for the VAE that `info` describes. By default, the layout is told from the shape."""
    stored = open_latents(path)
    if not 3 <= len(stored.shape) <= len(AXES) or 0 in stored.shape:
        raise InputError(f"{path} must hold latents such as (B, C, T, H, W) or (C, H, W), found {stored.shape}")
    if layout is not None:
        return LatentFile(stored, _checked_layout(path, stored.shape, layout))
    if stored.is_comfy and stored.provenance is None:
        stored = replace(stored, shape=comfy.unfolded_shape(info, stored.shape))
    is_from_comfy_nodes = stored.is_comfy and len(stored.shape) == (4 if info.time_stride is None else 5)
    if stored.provenance is not None or is_from_comfy_nodes:
        return LatentFile(stored, _own_layout(stored.shape))
    return LatentFile(stored, _infer_layout(path, stored.shape, info))


def _own_layout(shape: tuple[int, ...]) -> str:
    """Returns the layout that halovae and ComfyUI give to latents with this many axes."""
    return _VIDEO_LAYOUTS[len(shape)][0]


def _checked_layout(path: Path, shape: tuple[int, ...], stated: str) -> str:
    """Returns the layout that the user has stated, if the file can have it."""
    layout = stated.upper()
    if not set("CHW") <= set(layout) <= set(AXES) or len(set(layout)) != len(layout):
        raise InputError(f"--latent-layout takes C, H, W and perhaps B and T, in any order; found {stated!r}")
    if len(layout) != len(shape):
        raise InputError(f"--latent-layout {layout} has {len(layout)} axes, and {path} holds {shape}")
    return layout


def _infer_layout(path: Path, shape: tuple[int, ...], info: Info) -> str:
    """Tells the layout from where the VAE's channels are."""
    is_video = info.time_stride is not None
    usual = (_VIDEO_LAYOUTS if is_video else _IMAGE_LAYOUTS)[len(shape)]
    fitting = [layout for layout in usual if _fits(layout, shape, info)]
    if not fitting:
        _refuse_moments(path, shape, info)
        if len(shape) == len(AXES) or (len(shape) == 4 and not is_video and shape[1] > 1):
            return _own_layout(shape)  # the VAE then says whose latents have that many channels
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
    """Refuses an encoder's whole output, as trainers cache it. It could as well be another VAE's latents."""
    channels = shape[_own_layout(shape).index("C")]
    if channels == 2 * info.latent_channels:
        raise InputError(
            f"{path} has {channels} channels, and {info.title} takes {info.latent_channels}; it is another VAE's "
            "latents, or a mean joined to its log-variance, of which you can save the first half"
        )


def _fits(layout: str, shape: tuple[int, ...], info: Info) -> bool:
    sizes = dict(zip(layout, shape, strict=True))
    if layout.endswith("C") and sizes["W"] > _WIDEST_ASPECT * sizes["H"]:
        return False
    return sizes["C"] in (info.latent_channels, info.latent_channels * info.traits.stored_pack**2)
