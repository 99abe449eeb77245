"""What the rewrites cost in the half types: signal-to-noise ratios against the eager model in float32.

It fails if a default bundle misses validate's tolerance, is worse than eager bfloat16, or loses too much to rewrites.
Without a GPU, set TRITON_INTERPRET=1.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import halovae
from benchmarks.seeded import SEEDED_MODELS, SeededModel, call_diffusers, seeded, seeded_input
from halovae._util.devices import full_precision
from halovae._util.quantities import parse_size
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.bundle.traits import PARTS, PartName
from halovae.demo import TOY
from halovae.models import Autoencoder, load_model
from halovae.runtime.backends.triton.kernels import common

MAX_LOSS_DB = 3.0  # to the rewrites that are in the graphs; Winograd in space has only the two other limits
_H100_MEMORY = "80GiB"
_BLOCK_GROWTH = 64  # the interpreter is fastest on large blocks; the tests want several blocks in a small frame
_PRODUCTS = ("convolution", "_convolution", "mm", "bmm", "addmm", "baddbmm")

Errors = dict[PartName, float]  # relative


class Arm(NamedTuple):
    dtype: str
    backend: str
    with_rewrites: bool

    def __str__(self) -> str:
        return f"{self.dtype}, {self.backend}, {'default' if self.with_rewrites else 'no'} rewrites"


class Reference(NamedTuple):
    """A clip, and what the eager model makes of it in float32."""

    pixels: Tensor
    latents: Tensor
    decoded: Tensor

    def errors(self, latents: Tensor, decoded: Tensor) -> Errors:
        return {"encoder": relative_error(latents, self.latents), "decoder": relative_error(decoded, self.decoded)}


class _ProductsInFloat32(TorchDispatchMode):
    """A GPU sums a product in float32, and rounds once. That is also many times faster than a CPU's half types."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function.overloadpacket.__name__ not in _PRODUCTS:
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        result = function.overloadpacket(*pytree.tree_map_only(Tensor, Tensor.float, args), **kwargs)
        return result.to(args[0].dtype) if out is None else out.copy_(result)


@contextmanager
def rounding_as_a_gpu() -> Iterator[None]:
    """Makes a CPU round the half types as a GPU does, so that precision can be measured without one."""
    plain_cast = InterpreterBuilder.cast_impl

    def cast(builder: InterpreterBuilder, source: TensorHandle, target: Any) -> TensorHandle:
        """Triton's interpreter truncates to bfloat16, where a GPU takes the nearest value. It also widens slowly."""
        types = (source.dtype.scalar, target.scalar)
        if types == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if types == (tl.bfloat16, tl.float32):
            return TensorHandle(torch.tensor(source.data).view(torch.bfloat16).float().numpy(), tl.float32)
        return plain_cast(builder, source, target)

    with (
        mock.patch.object(InterpreterBuilder, "cast_impl", cast),
        mock.patch.object(common, "BLOCK_GROWTH", _BLOCK_GROWTH),
        _ProductsInFloat32(),
    ):
        yield


def read_pixels(path: Path, start: int, frames: int, size: tuple[int, int]) -> Tensor:
    """Returns the top left corner of some of the video's frames, as (1, 3, T, H, W) in [-1, 1]."""
    from halovae.io.media import read_clip

    height, width = size
    _, all_frames = read_clip(path)
    clip = np.stack([frame[:height, :width] for frame in islice(all_frames, start, start + frames)])
    return torch.from_numpy(clip).permute(3, 0, 1, 2)[None] * 2 - 1


def eager_mean(model: Autoencoder, pixels: Tensor) -> Tensor:
    return model.encode(pixels)[:, : model.traits.latent_channels]


def eager_bfloat16_errors(models: SeededModel, reference: Reference) -> Errors:
    """Eager is diffusers, if it has the VAE. This converts the weights in place, since H3 has 10 GB of them."""
    model, module = models
    pixels, latents = reference.pixels.bfloat16(), reference.latents.bfloat16()
    if module is None:
        model.to(pixels)
        return reference.errors(eager_mean(model, pixels), model.decode(latents))
    module.to(pixels.device, pixels.dtype)
    mean = call_diffusers(module, "encoder", pixels, model.traits)[:, : model.traits.latent_channels]
    return reference.errors(mean, call_diffusers(module, "decoder", latents, model.traits))


def bundle_errors(model: Autoencoder, reference: Reference, dtypes: Sequence[str]) -> Iterator[tuple[Arm, Errors]]:
    """The triton backend applies one rewrite more than the torch backend: Winograd in space."""
    for dtype in dtypes:
        for with_rewrites, backends in ((False, ["torch"]), (True, ["torch", "triton"])):
            with tempfile.TemporaryDirectory() as folder:
                halovae.export(model, folder, dtype=dtype, rewrites=None if with_rewrites else ())
                for backend in backends:
                    yield Arm(dtype, backend, with_rewrites), errors_on(backend, folder, reference)


def errors_on(backend: str, bundle: str, reference: Reference) -> Errors:
    device = reference.pixels.device
    memory = _H100_MEMORY if device.type == "cpu" else None  # it decides which layers get Winograd in space
    with halovae.load(bundle, backend=backend, device=device, memory=memory) as vae:
        latents = vae.encode(reference.pixels).mean
        vae.release()
        return reference.errors(latents, vae.decode(reference.latents))


def decibels(error: float) -> float:
    return -20 * math.log10(error)


def psnr(decoded: Tensor, pixels: Tensor) -> float:
    """Both are in [-1, 1], so the peak is 2."""
    return decibels(float((decoded.clamp(-1, 1) - pixels).square().mean().sqrt()) / 2)


def print_row(title: str, errors: Errors) -> None:
    print(f"{title}: " + ", ".join(f"{part} {decibels(errors[part]):.1f} dB" for part in PARTS), flush=True)


def misses(by_arm: dict[Arm, Errors], eager_bfloat16: Errors) -> Iterator[str]:
    for arm, errors in by_arm.items():
        if not arm.with_rewrites:
            continue
        plain = by_arm[Arm(arm.dtype, "torch", with_rewrites=False)]
        for part, error in errors.items():
            if error > TOLERANCES[arm.dtype]:
                yield f"{arm}: the {part} is beyond validate's tolerance"
            if error >= eager_bfloat16[part]:
                yield f"{arm}: the {part} is no better than eager bfloat16"
            if arm.backend == "torch" and decibels(plain[part]) - decibels(error) > MAX_LOSS_DB:
                yield f"{arm}: the {part} loses more than {MAX_LOSS_DB} dB"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"toy, one of {', '.join(SEEDED_MODELS)}, or the path of a checkpoint")
    parser.add_argument("--input", type=Path, help="a video or a picture (default: seeded noise)")
    parser.add_argument("--start", type=int, default=0, help="the video's first frame to take")
    parser.add_argument("--size", type=parse_size, default=(256, 256))
    parser.add_argument("--frames", type=int, default=21, help="21 reach a chunk of four latent frames")
    parser.add_argument("--dtypes", nargs="+", default=["float16", "bfloat16"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> int:
    args = _parse_arguments()
    if args.model in SEEDED_MODELS:
        models = seeded(args.model)
    else:
        models = SeededModel(load_model(TOY if args.model == "toy" else args.model).float(), diffusers_module=None)
    model = models.model
    frames = 1 if model.traits.time_stride is None else args.frames
    if args.input is None:
        pixels = seeded_input(model, "encoder", frames, args.size)
    else:
        pixels = read_pixels(args.input, args.start, frames, args.size)
    model, pixels = model.to(args.device), pixels.to(args.device)
    with full_precision():
        latents = eager_mean(model, pixels)
        reference = Reference(pixels, latents, model.decode(latents))
    if args.input is not None:
        print(f"float32, eager: the round trip's PSNR is {psnr(reference.decoded, pixels):.1f} dB", flush=True)

    by_arm = {}
    with rounding_as_a_gpu() if args.device == "cpu" else nullcontext():
        for arm, errors in bundle_errors(model.cpu(), reference, args.dtypes):
            by_arm[arm] = errors
            print_row(str(arm), errors)
        eager_bfloat16 = eager_bfloat16_errors(models, reference)
    print_row("bfloat16, eager", eager_bfloat16)

    found = list(misses(by_arm, eager_bfloat16))
    for miss in found:
        print(miss, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
