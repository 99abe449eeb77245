"""`halovae encode-all`, on the CPU. Each command is timed from its start to its exit.

rate   on photographs, beside `vae.encode` of tensors in memory and a plain diffusers loop. The VAE gets one core
scale  the peak memory for few and for many items, and the time of a rerun that finds them finished
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import halovae
from halovae._util.quantities import parse_size
from halovae.bundle.metrics import relative_error
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.io.datasets.buckets import Buckets, Size
from halovae.io.media import write_clip

_FILES_IN_A_FOLDER = 1500
_PHOTO_RATIOS = (1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9)
_BATCH = 8


def write_pictures(folder: Path, count: int) -> list[Path]:
    """Writes small PNGs and JPEGs of generated scenes, with sides from 16 to 64."""
    scene = ((scenes(1, 1, (256, 256), torch.Generator().manual_seed(0))[0, :, 0] + 1) * 127.5).byte()
    whole, draw, paths = Image.fromarray(scene.permute(1, 2, 0).numpy()), random.Random(0), []
    for index in range(count):
        paths.append(folder / f"{index // _FILES_IN_A_FOLDER}/{index}.{draw.choice(['png', 'jpg'])}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        left, top = draw.randrange(192), draw.randrange(192)
        whole.crop((left, top, left + draw.randint(16, 64), top + draw.randint(16, 64))).save(paths[-1])
        paths[-1].with_suffix(".txt").write_text("a caption")
    return paths


def write_clips(folder: Path, count: int) -> list[Path]:
    """Writes small videos of generated scenes, with 2 to 100 frames."""
    draw, paths = random.Random(0), []
    for index in range(count):
        size = (2 * draw.randint(8, 32), 2 * draw.randint(8, 32))
        frames = (scenes(1, draw.randint(2, 100), size, torch.Generator().manual_seed(index))[0] + 1) / 2
        paths.append(folder / f"clips/{index}.{draw.choice(['mp4', 'mkv', 'webm'])}")
        write_clip(paths[-1], frames.permute(1, 2, 3, 0).numpy(), Fraction(25))
    return paths


def run_command(*words: object, threads: int | None = None) -> tuple[float, float]:
    """Returns a command's seconds, and its peak memory in MiB."""
    environment = os.environ | ({} if threads is None else {"OMP_NUM_THREADS": str(threads)})
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "halovae", *map(str, words), "-q"], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"`halovae {words[0]}` failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def scale(folder: Path, counts: list[int]) -> None:
    run_command("export", TOY, "-o", folder / "toy", "--dtype", "float32")
    print("| Pictures | Seconds | Peak, MiB | Rerun, seconds |\n|---|---|---|---|")
    for count in counts:
        write_pictures(folder / str(count), count)
        words = ("encode-all", folder / "toy", folder / str(count), "-o", folder / f"{count} out", "--device", "cpu")
        (seconds, peak), (again, _) = run_command(*words), run_command(*words)
        print(f"| {count:,} | {seconds:.0f} | {peak:.0f} | {again:.1f} |", flush=True)


def write_crops(photographs: list[Path], folder: Path, count: int) -> list[Path]:
    """Writes JPEGs of large crops of the photographs, in the usual ratios."""
    folder.mkdir()
    draw, paths = random.Random(0), [folder / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        photo, ratio = Image.open(photographs[index % len(photographs)]).convert("RGB"), draw.choice(_PHOTO_RATIOS)
        height = draw.uniform(0.8, 1) * min(photo.height, photo.width / ratio)
        left, top = draw.uniform(0, photo.width - height * ratio), draw.uniform(0, photo.height - height)
        photo.crop((left, top, left + height * ratio, top + height)).save(path, quality=92)
    return paths


def diffusers_loop(module: Any, paths: list[Path], buckets: Buckets, out: Path) -> None:
    out.mkdir()
    for path in paths:
        photo = Image.open(path).convert("RGB")
        fitted = ImageOps.fit(photo, buckets.fit((photo.height, photo.width)).bucket[::-1], Image.Resampling.BOX)
        with torch.no_grad():
            latents = module.encode(torch.tensor(np.asarray(fitted)).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist
        save_file({"latents": latents.mean.contiguous()}, out / f"{path.name}.safetensors")


def seconds_of(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def rate(folder: Path, args: argparse.Namespace) -> None:
    import diffusers

    torch.set_num_threads(1)
    bundle = halovae.export(args.checkpoint, folder / "bundle", dtype="float32", parts=["encoder"])
    module, vae = diffusers.AutoencoderKL.from_pretrained(args.checkpoint), halovae.load(bundle, device="cpu")
    paths = write_crops(args.photographs, folder / "photos", args.count)
    buckets = Buckets(parse_size(args.resolution), 2 * vae.info.stride, upscales=True)
    by_bucket: dict[Size, list[torch.Tensor]] = defaultdict(list)
    for path in paths:
        photo = np.asarray(Image.open(path))
        fit = buckets.fit((photo.shape[0], photo.shape[1]))
        by_bucket[fit.bucket].append(torch.tensor(fit.apply(photo)))
    batches = [batch for frames in by_bucket.values() for batch in torch.stack(frames).split(_BATCH)]
    first = vae.encode(batches[0][:1]).mean

    def in_memory() -> None:
        for batch in batches:
            vae.encode(batch)

    times = defaultdict(list)
    for index in range(args.rounds):
        flags = ("-o", folder / f"encode-all {index}", "--resolution", args.resolution, "--device", "cpu")
        times["in memory"].append(seconds_of(in_memory))
        times["encode-all"].append(run_command("encode-all", bundle, folder / "photos", *flags, threads=1)[0])
        times["diffusers"].append(seconds_of(diffusers_loop, module, paths, buckets, folder / f"diffusers {index}"))

    print(f"{args.count} photographs in {len(by_bucket)} buckets. The error is that of the first one's latents")
    print("| Arm | Seconds | Pictures a second | Share | Error |\n|---|---|---|---|---|")
    base = statistics.median(times["in memory"])
    for arm, seconds in times.items():
        median, path = statistics.median(seconds), folder / f"{arm} 0/0.jpg.safetensors"
        error = "" if arm == "in memory" else f"{relative_error(load_file(path)['latents'].view_as(first), first):.1e}"
        listed = ", ".join(f"{each:.1f}" for each in seconds)
        print(f"| {arm} | {listed} | {args.count / median:.2f} | {base / median:.0%} | {error} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("scale").add_argument("--counts", type=int, nargs="+", default=[2000, 20000])
    add = modes.add_parser("rate").add_argument
    add("photographs", type=Path, nargs="+")
    add("--checkpoint", default="stabilityai/sd-vae-ft-mse", help="an AutoencoderKL of diffusers")
    add("--count", type=int, default=120)
    add("--resolution", default="256x256")
    add("--rounds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.mode == "scale":
            scale(Path(name), args.counts)
        else:
            rate(Path(name), args)


if __name__ == "__main__":
    main()
