"""Small data sets, and the commands that take them."""

import subprocess
import sys

import numpy as np
from media_files import encode, rgb_frames
from PIL import Image

SIZES = [(16, 24), (24, 16), (19, 21), (32, 32)]


def start(*words, **options):
    return subprocess.Popen([sys.executable, "-m", "halovae", *map(str, words)], **options)


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def picture(path, size=(16, 24), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(*size, seed=seed)).save(path, **options)
    return path


def clip(path, frames, size=(16, 24), seed=0):
    """Writes 25 frames a second: lossless RGB, unless the suffix is .mp4 or .mjpeg."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lossy = {".mp4": ("libx264", "yuv420p"), ".mjpeg": ("mjpeg", "yuvj420p")}
    codec, pixel_format = lossy.get(path.suffix, ("ffv1", "bgr0"))
    return encode(path, rgb_frames(pixels(frames, *size, seed=seed)), codec, pix_fmt=pixel_format)


def data_set(folder, pictures, clips):
    """Writes pictures of mixed sizes and clips of mixed lengths, all with captions, and returns their paths."""
    paths = [
        picture(folder / f"set {index % 3}/{index}.{'png' if index % 2 else 'JPG'}", SIZES[index % 4], index)
        for index in range(pictures)
    ]
    for index in range(clips):
        paths.append(clip(folder / f"clips/{index}.{'mkv' if index % 2 else 'mp4'}", 2 + 5 * index % 22, seed=index))
    for path in paths:
        path.with_suffix(".txt").write_text("a cat")
    return paths


def names(folder):
    """Returns the files below a folder, hidden ones too, but for the ledger's."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in found if path.parts[0] != ".halovae")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in names(folder)}


def versions(folder):
    """Returns what changes whenever a file is written."""
    return {name: ((folder / name).stat().st_ino, (folder / name).stat().st_mtime_ns) for name in names(folder)}
