"""What a push costs beyond the same chunk of `decode`. The two take turns, and each round gives a ratio."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import halovae
from halovae._util.quantities import parse_size
from halovae.tools.measuring import seconds


def push_all(vae: halovae.VAE, blocks: list[Tensor]) -> None:
    with vae.open_stream("decoder") as stream:
        for block in blocks:
            stream.push(block)
        stream.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--size", type=parse_size, default=(480, 832), help="in pixels")
    parser.add_argument("--pushes", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device")
    parser.add_argument("--backend")
    parser.add_argument("--gpus", type=int)
    args = parser.parse_args()

    with halovae.load(args.bundle, device=args.device, backend=args.backend, gpus=args.gpus) as vae:
        vae.warmup(args.size, parts=["decoder"])
        assert vae.last_plan is not None
        length = vae.last_plan.chunk_length  # a block of this many latent frames is one chunk of `decode`
        lengths = [1] + [length] * (args.pushes - 1)
        traits = vae.info.traits
        latents = torch.randn(traits.input_shape("decoder", sum(lengths), traits.latent_size(args.size)))
        latents = latents.to(vae.device, vae.dtype)
        arms: dict[str, Callable[[], object]] = {
            "decode": partial(vae.decode, latents),
            "push": partial(push_all, vae, list(latents.split(lengths, dim=2))),
        }
        for work in arms.values():
            work()
        times: dict[str, list[float]] = {name: [] for name in arms}
        for turn in range(args.rounds):
            for name in sorted(arms, reverse=turn % 2 == 1):  # so that neither is always the second
                times[name].append(seconds(arms[name], vae.device) / args.pushes)

    added = [100 * (push / decode - 1) for push, decode in zip(times["push"], times["decode"], strict=True)]
    low, middle, high = statistics.quantiles(added, n=4)
    for name, each in times.items():
        print(f"{name}: {1000 * statistics.median(each):.2f} ms for each chunk")
    print(f"a push adds {middle:.2f}%; half of the rounds are between {low:.2f}% and {high:.2f}%")


if __name__ == "__main__":
    main()
