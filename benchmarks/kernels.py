"""Compiles the triton backend's kernels for named GPUs, and reports what the compiler made. It needs no GPU.

The kernels are those that the released architectures launch, specialised by Triton itself from their real arguments.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks.dry_run import DryRun, Launch
from benchmarks.hollow import hollow_bundle
from benchmarks.released import MODELS
from benchmarks.sass import read_sass
from benchmarks.targets import TARGETS
from halovae.bundle.dtypes import EXPORT_DTYPES
from halovae.bundle.traits import PARTS, PartName

_SIZE = (720, 1280)
# Sizes that Triton would specialise on if it were allowed to: 1, odd, and a multiple of 16, in latent lines.
_OTHER_LATENT_SIZES = ((1, 1), (2, 3), (7, 13), (16, 32))
# Launches of one kernel that agree in these constants have the same width and the same way of addressing.
_KIND_CONSTANTS = ("CHANNELS", "WIDTH", "COLUMNS", "NORM", "ONES", "SHUFFLE", "SOURCE_ALIGNED", "AVERAGED")


@dataclass
class Compiled:
    kernel: str
    target: str
    constants: dict[str, Any]
    seconds: float
    threads: int
    registers: int
    spilled_bytes: int
    # These are known only for NVIDIA's GPUs.
    resident_warps: int | None = None
    loads_behind_stores: int | None = None
    load_bytes: list[int] | None = None  # of each load from global memory
    store_bytes: list[int] | None = None


def distinct_launches(
    run: DryRun, part: PartName, size: tuple[int, int], batch: int = 1, ranks: int = 1
) -> dict[Hashable, Launch]:
    """Returns one launch for each specialisation of a Triton kernel that the part needs at this size."""
    distinct = {}
    for program_launches in run.launches(part, size, batch, ranks):
        for launch in program_launches:
            if launch.kernel is not None:
                distinct[launch.specialisation(run.target)] = launch
    return distinct


def new_at_other_sizes(run: DryRun, part: PartName, known: Iterable[Hashable]) -> list[str]:
    """Returns the specialisations that other sizes and batches need beyond the `known` ones. There should be none."""
    traits = run.manifest.traits
    min_side, takes_batches = run.manifest.parts[part].min_side, run.manifest.parts[part].programs[-1].takes_batches
    found: set[Hashable] = set()
    for index, (rows, columns) in enumerate(_OTHER_LATENT_SIZES):
        size = (max(rows, min_side) * traits.stride, max(columns, min_side) * traits.stride)
        found.update(distinct_launches(run, part, size, batch=1 + index if takes_batches else 1))
    return sorted(map(str, found.difference(known)))


def heaviest(launches: Iterable[Launch]) -> list[Launch]:
    """Returns the launch with the most tensors for each kernel, width and way of addressing.

    Launches that read one frame count apart from those that read several. They take larger blocks, so either kind may
    need the most registers.
    """
    by_kind = {}
    for launch in sorted(launches, key=_weight):
        constants = tuple(launch.kwargs.get(name) for name in _KIND_CONSTANTS)
        reads_one_frame = sum(launch.kwargs.get("USED", ())) + len(launch.kwargs.get("PARTS", ())) == 1
        by_kind[launch.name, constants, reads_one_frame] = launch  # it replaces a lighter one
    return list(by_kind.values())


def compile_for(launch: Launch, target: str) -> Compiled:
    started = time.perf_counter()
    kernel = launch.compiled(target)
    constants = {name: value for name, value in launch.kwargs.items() if name.isupper()}
    threads = kernel.metadata.num_warps * TARGETS[target].warp_size
    facts = (launch.name, target, constants, time.perf_counter() - started, threads)
    if TARGETS[target].backend == "hip":
        resources = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size): +(\d+)", kernel.asm["amdgcn"]))
        return Compiled(*facts, int(resources["vgpr_count"]), int(resources["private_segment_fixed_size"]))
    sass, ptx = read_sass(kernel), kernel.asm["ptx"]
    return Compiled(
        *facts,
        registers=sass.registers,
        spilled_bytes=sass.spilled_bytes,
        resident_warps=sass.resident_warps,
        loads_behind_stores=sass.loads_behind_stores,
        load_bytes=_access_bytes(ptx, "ld"),
        store_bytes=_access_bytes(ptx, "st"),
    )


def _weight(launch: Launch) -> tuple[int, int]:
    """Returns its tensors, and the frames that a thread holds."""
    tensors = sum(isinstance(argument, Tensor) for argument in pytree.tree_leaves(launch.kwargs))
    return tensors, launch.kwargs.get("FRAMES", 0)


def _access_bytes(ptx: str, operation: str) -> list[int]:
    """Returns the bytes of each "ld" or "st" on global memory. `ld.global.v4.b32` moves 4 elements of 32 bits."""
    sizes = []
    for vector_length, bits in re.findall(rf"\b{operation}\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx):
        elements = int(vector_length) if vector_length else 1
        sizes.append(elements * int(bits) // 8)
    return sizes


def _print_table(compiled: Sequence[Compiled], targets: Sequence[str]) -> None:
    print("| GPU | Kernels | Seconds to compile | Most registers | Spilled bytes |")
    print("|---|---|---|---|---|")
    for target in targets:
        kernels = [kernel for kernel in compiled if kernel.target == target]
        seconds = sum(kernel.seconds for kernel in kernels)
        registers = max(kernel.registers for kernel in kernels)
        spilled_bytes = sum(kernel.spilled_bytes for kernel in kernels)
        print(f"| {target} | {len(kernels)} | {seconds:.1f} | {registers} | {spilled_bytes} |")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dtype", choices=EXPORT_DTYPES, default="float16")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--heaviest", action="store_true", help="only the heaviest launches of each kernel and width")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET")
    return args


def _launches_of(run: DryRun, part: PartName) -> dict[Hashable, Launch]:
    """Returns those on one GPU, and those of a rank among several."""
    tiling = run.manifest.traits.tiling
    if tiling:
        return distinct_launches(run, part, (tiling.side, tiling.side))
    return distinct_launches(run, part, _SIZE) | distinct_launches(run, part, _SIZE, ranks=4)


def main() -> None:
    args = _parse_arguments()
    compiled: list[Compiled] = []
    specialised_by_size: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        triton.knobs.cache.dir = str(Path(folder, "empty-cache"))
        bundles = [hollow_bundle(name, args.dtype, Path(folder, name), args.parts) for name in args.models]
        for target in args.targets:
            launches: dict[Hashable, Launch] = {}
            for bundle in bundles:
                run = DryRun(bundle, target=target)
                for part in args.parts:
                    found = _launches_of(run, part)
                    specialised_by_size += new_at_other_sizes(run, part, found)
                    launches |= found
            chosen = heaviest(launches.values()) if args.heaviest else launches.values()
            compiled += [compile_for(launch, target) for launch in chosen]
    if args.json:
        kernels = [asdict(kernel) for kernel in compiled]
        print(json.dumps({"kernels": kernels, "specialised_by_size": specialised_by_size}))
    else:
        added = len(specialised_by_size)
        print(f"Triton {triton.__version__}, {args.dtype}. Kernels that another size would add: {added}\n")
        _print_table(compiled, args.targets)


if __name__ == "__main__":
    main()
