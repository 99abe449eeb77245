"""What a push costs beyond the same chunk of `decode`. The two take turns, and each round gives a ratio."""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import halovae
from halovae._util.quantities import parse_size
from halovae.tools.measuring import seconds

Work = Callable[[], object]

_TRACED_ROUNDS = 7


def push_all(vae: halovae.VAE, blocks: list[Tensor]) -> None:
    with vae.open_stream("decoder") as stream:
        for block in blocks:
            stream.push(block)
        stream.finish()


def seconds_outside_steps(vae: halovae.VAE, work: Work) -> float:
    """Leaves out the steps that both ways share, and with them most of the noise."""
    in_steps: list[float] = []
    with vae.trace(lambda step: in_steps.append(step.seconds)):
        return seconds(work, vae.device) - sum(in_steps)


def in_turns(arms: dict[str, Work], rounds: int, measure: Callable[[Work], float]) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in arms}
    for turn in range(rounds):
        for name in sorted(arms, reverse=turn % 2 == 1):  # so that neither is always the second
            figures[name].append(measure(arms[name]))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--size", type=parse_size, default=(480, 832), help="in pixels")
    parser.add_argument("--pushes", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=100)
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
        arms: dict[str, Work] = {
            "decode": partial(vae.decode, latents),
            "push": partial(push_all, vae, list(latents.split(lengths, dim=2))),
        }
        for work in arms.values():
            work()
        times = in_turns(arms, args.rounds, lambda work: seconds(work, vae.device) / args.pushes)
        outside = in_turns(arms, _TRACED_ROUNDS, lambda work: seconds_outside_steps(vae, work) / args.pushes)

    chunk = statistics.median(times["decode"])
    added = [100 * (push / decode - 1) for push, decode in zip(times["push"], times["decode"], strict=True)]
    margin = 2 * statistics.stdev(added) / math.sqrt(len(added))
    own = statistics.median(outside["push"]) - statistics.median(outside["decode"])
    print(f"a chunk of decode takes {1000 * chunk:.1f} ms")
    print(f"a push adds {statistics.mean(added):.2f}%, give or take {margin:.2f} (two standard errors)")
    print(f"outside the stages, exchanges and copies it adds {1000 * own:.2f} ms, or {100 * own / chunk:.2f}%")


if __name__ == "__main__":
    main()
