"""The models that the check runs, with seeded weights. As a program, it exports one and compiles its kernels."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

import halovae
from benchmarks.released import FLUX, MODELS
from halovae.bundle.traits import PartName
from halovae.models.families.autoencoder_kl import AutoencoderKL
from halovae.models.nn.autoencoder import Autoencoder

TOY = "toy"


@dataclass(frozen=True)
class Case:
    make: Callable[[], Autoencoder]
    frames: int
    size: tuple[int, int]
    parts: tuple[PartName, ...] = ("decoder", "encoder")

    def model(self) -> Autoencoder:
        with torch.device("meta"):  # skips the initialisation of weights that are about to be replaced
            model = self.make()
        return model.to_empty(device="cpu").seed()

    def input(self, model: Autoencoder, part: PartName) -> Tensor:
        traits = model.traits
        shape = traits.input_shape(part, traits.latent_frames(self.frames), traits.latent_size(self.size))
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return noise.div(2).clamp(-1, 1) if part == "encoder" else noise

    def __str__(self) -> str:
        return "{}x{}x{}".format(self.frames, *self.size)


def _toy() -> Autoencoder:
    narrow = {"block_out_channels": (8,), "decoder_block_out_channels": (8,), "norm_num_groups": 2}
    return AutoencoderKL(replace(FLUX, latent_channels=8, layers_per_block=1, force_upcast=False, **narrow))


# 33 frames take the first chunks, and a longest one.
RELEASED = {
    "seedvr2": Case(MODELS["seedvr2"], 33, (720, 1280)),
    "wan2.2": Case(MODELS["wan2.2"], 33, (704, 1280)),
    "wan2.1": Case(MODELS["wan2.1"], 33, (720, 1280)),
    "flux": Case(MODELS["flux"], 1, (1024, 1024)),
}
# These run only if they are named, since they would take the quick check past its time.
_OTHERS = {
    "ltx2.3": Case(MODELS["ltx2.3"], 65, (704, 1280)),
    "hunyuan1.5": Case(MODELS["hunyuan1.5"], 17, (720, 1280)),
    "hunyuan1.0": Case(MODELS["hunyuan1.0"], 33, (720, 1280)),
    "cogvideox": Case(MODELS["cogvideox"], 49, (480, 720)),
    "h3": Case(MODELS["h3"], 22, (720, 1280)),
    "taew2.1": Case(MODELS["taew2.1"], 81, (720, 1280)),
    "taesd": Case(MODELS["taesd"], 1, (1024, 1024)),
}
CASES = RELEASED | _OTHERS | {TOY: Case(_toy, 1, (4, 6), parts=("decoder",))}


def case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("bundle", type=Path)
    return parser


def main() -> None:
    args = case_parser(__doc__).parse_args()
    case = CASES[args.model]
    bundle = halovae.export(case.model(), args.bundle, dtype="float16", parts=case.parts)
    with halovae.load(bundle, backend="triton") as vae:
        side = 2 * vae.info.traits.stride  # a model that reflects needs two lines
        vae.warmup((side, side), frames=case.frames)
    print(f"{args.model}: exported, and its kernels are compiled")


if __name__ == "__main__":
    main()
