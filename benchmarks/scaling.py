"""Predicts a clip's time on several GPUs, from the schedule of the rank that has the most lines. It needs no GPU.

The launches and the messages are the real executor's. Their costs are assumptions:

- A launch takes the time of its roofline on an H100. Small bands are as efficient as large ones, which flatters many
  GPUs.
- An exchange takes a fixed latency, plus this rank's outgoing bytes at the link's rate. No computing overlaps it.
- Rank 0 gets the result. That takes the other ranks' bytes at the link's rate, and two latencies.
- Without CUDA graphs, a chunk takes at least as long as the host needs to enqueue it.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.costs import H100, Costs
from benchmarks.dry_run import Chunk, DryRun
from benchmarks.hollow import add_bundle_flags, named_bundles
from benchmarks.roofline import usual_frames
from halovae._util.quantities import parse_size
from halovae.bundle.manifest import Program
from halovae.bundle.traits import PARTS
from halovae.runtime.planning.plan import RankPlan


class Interconnect(NamedTuple):
    latency: float  # the seconds of a call that moves nothing
    bytes_per_second: float  # out of one GPU, or into it


INTERCONNECTS = {"NVLink": Interconnect(20e-6, 300e9), "PCIe": Interconnect(50e-6, 20e9)}
HOST_SECONDS_PER_LAUNCH = 40e-6
HOST_SECONDS_PER_EXCHANGE = 100e-6

_MODELS = ("wan2.2", "seedvr2", "wan2.1")
_RANKS = (1, 2, 4, 8)


def clip_seconds(plan: RankPlan, chunks: Sequence[Chunk], costs: Costs, link: Interconnect, cuda_graphs: bool) -> float:
    total = 0.0
    for chunk in chunks:
        on_device = sum(map(costs.seconds, chunk.launches))
        on_device += _exchange_seconds(chunk, link) + _gathering_seconds(plan, chunk.program, link)
        total += on_device if cuda_graphs else max(on_device, _host_seconds(chunk))
    return total


def _exchange_seconds(chunk: Chunk, link: Interconnect) -> float:
    return sum(link.latency + sum(bytes_by_rank) / link.bytes_per_second for bytes_by_rank in chunk.exchanges)


def _gathering_seconds(plan: RankPlan, program: Program, link: Interconnect) -> float:
    geometry = plan.geometry
    if geometry.ranks == 1:
        return 0.0
    others_lines = geometry.full - len(geometry.share(0))
    nbytes = program.tensors[program.output].nbytes(geometry.sizes(plan.manifest, others_lines))
    return 2 * link.latency + nbytes / link.bytes_per_second


def _host_seconds(chunk: Chunk) -> float:
    return len(chunk.launches) * HOST_SECONDS_PER_LAUNCH + len(chunk.exchanges) * HOST_SECONDS_PER_EXCHANGE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_bundle_flags(parser, _MODELS)
    parser.add_argument("--part", choices=PARTS, default="decoder")
    parser.add_argument("--size", type=parse_size, default=(720, 1280))
    args = parser.parse_args()
    print("Predicted seconds on H100s, and in brackets with CUDA graphs.\n")
    print(f"| Model | Frames | Link | {' | '.join(f'{ranks} GPU' for ranks in _RANKS)} |")
    print("|---" * (3 + len(_RANKS)) + "|")
    costs = Costs(H100)
    for name, bundle in named_bundles(args, [args.part]):
        run, frames = DryRun(bundle), usual_frames(name)
        cells: dict[str, list[str]] = {link_name: [] for link_name in INTERCONNECTS}
        for ranks in _RANKS:
            plan = run.plan(args.part, args.size, ranks=ranks, frames=frames)
            chunks = run.clip(plan, frames)
            for link_name, link in INTERCONNECTS.items():
                eager, graphed = (clip_seconds(plan, chunks, costs, link, graphs) for graphs in (False, True))
                cells[link_name].append(f"{eager:.3f} ({graphed:.3f})")
        for link_name, row in cells.items():
            print(f"| {name} | {frames} | {link_name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
