"""Counts the kernels and the scratch of a chunk's engines, from TensorRT-RTX's build log. It needs no GPU."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from halovae._util.quantities import format_bytes, parse_size
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.engines.compiler import Compiled, Compiler, profile
from halovae.engines.part_plans import AtOnce, plan_part
from halovae.runtime.backends.names import TENSORRT_RTX
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.footprint import UNFUSED

_LAYER = re.compile(r"^Name: (?P<name>.*?), LayerType: (?P<kind>\w+),", re.MULTILINE)
_ON_THE_HOST = "shape_call"  # the kind of layer that computes sizes, and launches nothing


class Counts(NamedTuple):
    kernels: int
    convolutions: int  # among the kernels
    reformats: int  # layers that only change a tensor's layout
    scratch_bytes: int


def count(compiled: Compiled) -> Counts:
    text = "\n".join(compiled.log)
    kernels = [layer for layer in _LAYER.finditer(text) if layer["kind"] != _ON_THE_HOST]
    if not kernels or compiled.scratch_bytes is None:
        raise ValueError("the builder's log lists no kernels, or states no scratch")
    # A convolution that is fused with its neighbours has another kind, but keeps "Corr" in its name.
    convolutions = sum(layer["kind"] == "correlation" or "Corr" in layer["name"] for layer in kernels)
    reformats = len(re.findall(r"Layer\(Reformat\)|LayerType: Reformat", text))
    return Counts(len(kernels), convolutions, reformats, compiled.scratch_bytes)


def steady_chunk(
    bundle: Bundle, part: PartName, size: tuple[int, int], gpus: int, length: int = 1, stills: int = 1
) -> list[tuple[str, Counts]]:
    """Returns the title and the counts of each stage that the chunk runs, with one band on each GPU.

    The chunk has `length` latent frames, or else is a batch of `stills`.
    """
    plans = plan_part(Division(bundle.manifest, ranks=gpus), part, size, None, AtOnce(stills, length), UNFUSED)
    if (plans.limits.stills, plans.limits.chunk_length) != (stills, length):
        raise ValueError(f"at this size, the engines take {plans.limits.describe_at_once() or 'one item and step'}")
    plan, compiler = plans.stills or plans.long or plans.clip, Compiler(bundle, TENSORRT_RTX, portable=True)
    rows = []
    for run in plan.programs[-1].runs:
        stage = plan.stages[run.stage]
        shapes = profile(bundle.manifest, plan.part, stage, plans.limits)
        rows.append((stage.title, count(compiler.compile(stage, shapes))))
    return rows


def total(rows: list[tuple[str, Counts]]) -> Counts:
    """The stages run in turn, so they share the scratch."""
    kernels, convolutions, reformats, scratch_bytes = zip(*(counts for _, counts in rows), strict=True)
    return Counts(sum(kernels), sum(convolutions), sum(reformats), max(scratch_bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--part", choices=("encoder", "decoder"), default="decoder")
    parser.add_argument("--size", type=parse_size, default=(1080, 1920))
    parser.add_argument("--gpus", type=int, default=2)
    at_once = parser.add_mutually_exclusive_group()
    at_once.add_argument("--chunk", type=int, choices=(1, 2, 4), default=1, help="its latent frames")
    at_once.add_argument("--batch", type=int, default=1, help="count a batch of this many stills")
    args = parser.parse_args()
    rows = steady_chunk(Bundle(args.bundle), args.part, args.size, args.gpus, args.chunk, args.batch)
    print("kernels  convolutions  reformats     scratch  stage")
    for title, counts in [*rows, ("the chunk", total(rows))]:
        scratch = format_bytes(counts.scratch_bytes)
        print(f"{counts.kernels:7}  {counts.convolutions:12}  {counts.reformats:9}  {scratch:>10}  {title}")
    print(f"{total(rows).kernels / (args.chunk * args.batch):.1f} kernels for each latent frame or still")


if __name__ == "__main__":
    main()
