"""Many requests of mixed sizes on two ranks, bad and abandoned ones among them. Every good result is checked.

torchrun --standalone --nproc-per-node 2 -m tests.soak.ranks BUNDLE --checkpoint SOURCE
"""

import argparse
import functools
import random
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

import psutil
import torch

import halovae
from benchmarks.seeded import seeded_input
from halovae.bundle.dtypes import dtype_name
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.bundle.traits import PARTS, PartName
from halovae.cli.torchrun import joined
from halovae.models import load_model
from halovae.tools.measuring import run_part

KINDS = ["whole"] * 5 + ["stream", "pushed"] * 2 + ["abandoned", "not finite", "different"]
MOST_GROWTH = 1.05  # from the second quarter of the run to the last


def stream_part(vae: halovae.VAE, part: PartName, chunks: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    if part == "decoder":
        return vae.decode_stream(chunks)
    return (posterior.moments for posterior in vae.encode_stream(chunks))


def push_part(vae: halovae.VAE, part: PartName, pieces: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Goes on in a fork after each push, and abandons its source."""
    stream = vae.open_stream(part)
    for piece in pieces:
        result, stream = stream.push(piece), stream.fork()
        yield result if part == "decoder" else result.moments


def used_bytes(device: torch.device) -> int:
    on_gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return int(psutil.Process().memory_info().rss) + on_gpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--device")
    args = parser.parse_args()
    model, choices = load_model(args.checkpoint).float(), random.Random(0)

    @functools.cache
    def case(part: PartName, frames: int, rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
        x = seeded_input(model, part, frames, (rows * model.traits.stride, columns * model.traits.stride))
        return x, model.run(part, x)

    seen: Counter[str] = Counter()
    memory, worst = [], 0.0
    with joined(args.device, None, 60) as (group, device), halovae.load(args.bundle, group=group, device=device) as vae:
        rank, last = vae.rank, vae.rank == vae.ranks - 1
        for _ in range(args.requests):
            kind, part = choices.choice(KINDS), choices.choice(PARTS)
            x, expected = case(part, choices.choice((1, 5, 9)), choices.choice((2, 3, 5, 8)), choices.choice((2, 6)))
            if kind in ("not finite", "different"):
                if last:
                    x = x + (torch.nan if kind == "not finite" else 1)
                try:
                    run_part(vae, part, x)
                except halovae.HalovaeError:
                    pass
                else:
                    sys.exit(f"rank {rank}: a request that was {kind} on one rank went through")
            elif kind == "abandoned":
                next(stream_part(vae, part, [x]))
            else:
                pieces = x.split(choices.randint(1, 3), dim=2)
                in_pieces = push_part if kind == "pushed" else stream_part
                result = run_part(vae, part, x) if kind == "whole" else torch.cat([*in_pieces(vae, part, pieces)], 2)
                worst = max(worst, relative_error(result.cpu(), expected))
            seen[kind] += 1
            memory.append(used_bytes(vae.device))
    quarter = len(memory) // 4
    early, late = (statistics.median(span) / 2**20 for span in (memory[quarter : 2 * quarter], memory[-quarter:]))
    print(f"rank {rank}: {dict(seen)}; worst error {worst:.1e}; memory {early:.0f} MiB, then {late:.0f} MiB")
    tolerance = TOLERANCES[dtype_name(vae.dtype)]
    return int(worst > tolerance or late > MOST_GROWTH * early)


if __name__ == "__main__":
    sys.exit(main())
