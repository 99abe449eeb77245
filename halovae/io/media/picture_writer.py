"""Writing a picture, or a folder of numbered pictures, through Pillow."""

import io
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from halovae._util.files import atomic_file, flush_to_disk, temporary_name, writing
from halovae.errors import OutputError

_PNG = {"format": "PNG", "compress_level": 3}
_JPEG = {"format": "JPEG", "quality": 95, "subsampling": 0}
_TIFF = {"format": "TIFF"}
PICTURE_ENCODERS: dict[str, dict[str, Any]] = {  # the arguments of Image.save, by suffix
    ".png": _PNG,
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": {"format": "WEBP", "lossless": True},
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".bmp": {"format": "BMP"},
}


def write_picture(path: Path, frames: Iterator[np.ndarray]) -> int:
    """Writes a clip of exactly one frame, and returns 1."""
    with atomic_file(path) as partial:
        partial.touch()  # so that a bad destination fails before the frame is computed
        frame = next(frames)
        if next(frames, None) is not None:
            raise OutputError(
                f"cannot write {path}: a picture holds one frame and the clip has more; "
                f"name a video ({path.stem}.mp4) or a folder ({path.stem})"
            )
        try:
            partial.write_bytes(_encode(frame, PICTURE_ENCODERS[path.suffix.lower()]))
        except ValueError as error:
            raise OutputError(f"cannot write {path}: {error}; name a .png") from error
    return 1


def write_folder(path: Path, frames: Iterator[np.ndarray]) -> int:
    """Writes 000001.png and so on as a new folder, or in place of an empty one. Returns the count of frames."""
    with writing(path):
        is_empty_folder = path.is_dir() and not any(path.iterdir())
        if path.exists() and not is_empty_folder:
            raise OutputError(f"cannot write {path}: it exists and is not an empty folder; remove it or name another")
        target = path.resolve()  # a link to an empty folder stays a link
        partial = temporary_name(target)
        partial.mkdir(parents=True)
        try:
            count = 0
            for frame in frames:
                count += 1
                file = partial / f"{count:06d}.png"
                file.write_bytes(_encode(frame, _PNG))
                flush_to_disk(file)
            if target.exists():
                target.rmdir()  # fails if something was put there meanwhile
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return count


def _encode(frame: np.ndarray, options: dict[str, Any]) -> bytes:
    """Returns the content of a picture file. Pillow does not write the file itself, as it can miss a short write."""
    buffer = io.BytesIO()
    Image.fromarray(np.rint(frame * 255).astype(np.uint8)).save(buffer, **options)
    return buffer.getvalue()
