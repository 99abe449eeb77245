"""Videos, pictures and folders of pictures as streams of float32 RGB or RGBA frames in [0, 1]."""

from halovae.io.media.display import in_profile
from halovae.io.media.frames import ClipInfo, WriteOptions
from halovae.io.media.paths import glance, read_clip, write_clip

__all__ = ["ClipInfo", "WriteOptions", "glance", "in_profile", "read_clip", "write_clip"]
