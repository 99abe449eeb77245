"""Making media files with PyAV, reading them back with halovae, and colour values taken from the standards."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import ImageCms

import halovae
from halovae.errors import InputError
from halovae.io.media import read_clip

# RGB -> YPbPr as the standards print it, by the code that tags it.
BT709, UNTAGGED, BT601, BT2020 = 1, 2, 6, 9
MATRICES = {
    BT601: np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]),
    BT709: np.array([[0.2126, 0.7152, 0.0722], [-0.114572, -0.385428, 0.5], [0.5, -0.454153, -0.045847]]),
    BT2020: np.array([[0.2627, 0.678, 0.0593], [-0.139630, -0.360370, 0.5], [0.5, -0.459786, -0.040214]]),
}
COLOURS = np.array([[0, 0, 0], [1, 1, 1], [0.8, 0.2, 0.1], [0.1, 0.7, 0.3], [0.2, 0.3, 0.9]])


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def flat(colour, height=16, width=16):
    return np.full((height, width, 3), colour, np.float32)


def read(path, **options):
    info, frames = read_clip(path, **options)
    clip = np.stack(list(frames))
    assert clip.dtype == np.float32 and clip.shape[1:] == (info.height, info.width, 3)
    assert clip.min() >= 0 and clip.max() <= 1
    return info, clip


def read_frames(path, alpha=False):
    """Returns a tensor of (frames, height, width, colours)."""
    return torch.from_numpy(np.stack(list(read_clip(path, alpha)[1])))


def assert_pixels(clip, expected):
    assert_array_equal(clip, np.asarray(expected, np.float32) / 255)


def assert_refused(path, cause):
    with pytest.raises(InputError) as caught:
        read(path)
    message = str(caught.value)
    assert str(path) in message and cause in message.replace(str(path), "") and "\n" not in message


def rgb_frames(clip):
    return [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in clip]


def yuv_frame(codes, pixel_format, height=16, width=16):
    frame = av.VideoFrame(width, height, pixel_format)
    for plane, code in zip(frame.planes, codes, strict=False):
        np.frombuffer(plane, "<u2" if pixel_format.endswith("le") else "u1")[:] = code
    return frame


def encode(path, frames, codec="ffv1", *, times=None, turn=None, muxer=None, **settings):
    """`times` are in milliseconds; `settings` are attributes of the encoder."""
    if codec == "libx265":
        settings.setdefault("options", {"x265-params": "log-level=none:scenecut=0:open-gop=0"})
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, 25, width=frames[0].width, height=frames[0].height)
        if times:
            settings["time_base"] = Fraction(1, 1000)
            for frame, time in zip(frames, times, strict=True):
                frame.pts, frame.time_base = time, settings["time_base"]
        for name, value in ({"pix_fmt": frames[0].format.name} | settings).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        for frame in [*frames, None]:
            for packet in stream.encode(frame):
                if codec == "libx265" and len(frames) <= 2:  # it gives so short a clip random decoding times
                    packet.dts = packet.pts
                container.mux(packet)
    return path


def filtered(frame, name, arguments):
    """Returns what one of FFmpeg's filters makes of a frame, or None if it drops it."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    graph.push(frame)
    try:
        return graph.pull()
    except av.BlockingIOError:
        return None


def field_order(frame):
    if not frame.interlaced_frame:
        return None
    return "bff" if filtered(frame, "select", "eq(interlace_type,BOTTOMFIRST)") else "tff"


def played(path):
    """Returns a video as FFmpeg plays it: its frames, when it ends, and the aspect of its whole picture."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        frames = list(container.decode(stream))
        end = frames[-1].time + float(frames[-1].duration * stream.time_base)
        return frames, end, frames[0].width * (stream.sample_aspect_ratio or 1) / frames[0].height


def pass_through_vae(folder):
    """Returns a tiny autoencoder of one level, whose decoder gives back the pixels that its encoder took."""
    identity = torch.nn.init.dirac_(torch.zeros(3, 3, 3, 3))
    weights = {"encoder.0": identity, "encoder.2": identity / 500, "decoder.1": identity * 500, "decoder.4": identity}
    weights |= {f"{block}.conv.{index}": 0 * identity for block in ("encoder.1", "decoder.3") for index in (0, 2, 4)}
    state = {f"{name}.weight": weight for name, weight in weights.items()}
    torch.save(state | {f"{name}.bias": torch.zeros(3) for name in weights}, folder / "vae.pth")
    options = {"dtype": "float32", "whole": True, "rewrites": [], "config": {"vae_scale": 1}}
    bundle = halovae.export(folder / "vae.pth", folder / "bundle", **options)
    return halovae.load(bundle, backend="torch", device="cpu")


def swapped_profile():
    """Returns sRGB with red and blue exchanged, so that the right result is known without a colour engine."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
