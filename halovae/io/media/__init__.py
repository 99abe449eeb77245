"""Videos, pictures and folders of pictures as streams of float32 (H, W, 3) RGB frames in [0, 1]."""

from halovae.io.media.frames import ClipInfo
from halovae.io.media.paths import read_clip, write_clip

__all__ = ["ClipInfo", "read_clip", "write_clip"]
