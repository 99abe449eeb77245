"""Videos, pictures and folders of pictures as streams of float32 (H, W, 3) RGB frames in [0, 1]."""

from halovae.media.clip import read_clip, write_clip
from halovae.media.frames import ClipInfo

__all__ = ["ClipInfo", "read_clip", "write_clip"]
