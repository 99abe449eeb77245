"""Compiles the triton backend's kernels for named GPUs, with none at hand, and reports what the compiler made.

The kernels are those that the released architectures launch, specialised by Triton itself from their real arguments.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from torch.utils import _pytree as pytree
from triton.backends.compiler import GPUTarget

from benchmarks.dry_run import DryRun, Launch
from benchmarks.hollow import MODELS, hollow_bundle
from halovae.bundle.traits import PARTS, PartName

_SIZE = (720, 1280)
# Sizes that Triton would specialise on if it were allowed to: 1, odd, and a multiple of 16, in latent lines.
_OTHER_LATENT_SIZES = ((1, 1), (2, 3), (7, 13), (16, 32))


@dataclass
class Compiled:
    kernel: str
    sm: int
    dtype: str
    constants: dict[str, Any]
    seconds: float
    registers: int
    spilled_bytes: int
    load_bytes: list[int]  # of each load from global memory
    store_bytes: list[int]


class _NamedGpu:
    """As much of a driver as Triton needs to compile. Triton keeps kernels by device, so each GPU is one."""

    def __init__(self, sm: int) -> None:
        self.sm = sm

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.sm, 32)

    def get_current_device(self) -> int:
        return self.sm

    def get_current_stream(self, device: int) -> int:
        return 0


def specialisation(launch: Launch) -> Hashable:
    """What Triton compiles a launch for: its constants, its types, and what it has noticed in the other arguments."""
    *_, bind = launch.kernel.device_caches[triton.runtime.driver.active.get_current_device()]
    return launch.name, str(bind(*launch.args, **launch.kwargs)[1])


def distinct(run: DryRun, part: PartName, size: tuple[int, int], batch: int = 1) -> dict[Hashable, Launch]:
    launches = (launch for program in run.launches(part, size, batch) for launch in program if launch.kernel)
    return {specialisation(launch): launch for launch in launches}


def new_at_other_sizes(run: DryRun, part: PartName, known: Iterable[Hashable]) -> list[str]:
    traits, least = run.manifest.traits, run.manifest.parts[part].min_side
    found: set[Hashable] = set()
    for index, lines in enumerate(_OTHER_LATENT_SIZES):
        rows, columns = (max(count, least) * traits.stride for count in lines)
        found |= distinct(run, part, (rows, columns), batch=1 + index if traits.tiling else 1).keys()
    return sorted(map(str, found.difference(known)))


def heaviest(launches: Iterable[Launch]) -> list[Launch]:
    """For each kernel, width and way of addressing, the launches with the most tensors: of one frame, and of several.

    Both press on registers, since one frame is taken in larger blocks.
    """

    def kind(launch: Launch) -> Hashable:
        flags = ("CHANNELS", "WIDTH", "COLUMNS", "NORM", "ONES", "SHUFFLE", "SOURCE_ALIGNED")
        return launch.name, *map(launch.kwargs.get, flags), len(launch.kwargs.get("SOURCES", ())) == 1

    by_weight = sorted(launches, key=lambda launch: len(_tensors(launch)))
    return list({kind(launch): launch for launch in by_weight}.values())


def compile_for(launch: Launch, sm: int, dtype: str) -> Compiled:
    triton.runtime.driver.set_active(_NamedGpu(sm))
    started = time.perf_counter()
    kernel = launch.kernel.run(*launch.args, grid=(1,), warmup=True, **launch.kwargs)
    seconds = time.perf_counter() - started
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    resources = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}
    return Compiled(
        launch.name,
        sm,
        dtype,
        launch.kwargs,
        seconds,
        resources["REG"],
        resources["STACK"],
        _access_bytes(kernel.asm["ptx"], "ld"),
        _access_bytes(kernel.asm["ptx"], "st"),
    )


def _tensors(launch: Launch) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(launch.args) if isinstance(x, Tensor)]


def _access_bytes(ptx: str, operation: str) -> list[int]:
    accesses = re.findall(rf"\b{operation}\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), default="float16")
    parser.add_argument("--sm", nargs="+", type=int, default=[80, 90, 120])
    parser.add_argument("--heaviest", action="store_true", help="only the heaviest launches of each kernel and width")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET")

    triton.runtime.driver.set_active(_NamedGpu(args.sm[0]))
    launches: dict[Hashable, Launch] = {}
    by_size: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        triton.knobs.cache.dir = str(Path(folder, "empty-cache"))
        for name in args.models:
            run = DryRun(hollow_bundle(name, args.dtype, Path(folder, name), args.parts))
            tiling = run.manifest.traits.tiling
            for part in args.parts:
                found = distinct(run, part, (tiling.side, tiling.side) if tiling else _SIZE)
                by_size += new_at_other_sizes(run, part, found)
                launches |= found
        chosen = heaviest(launches.values()) if args.heaviest else launches.values()
        compiled = [compile_for(launch, sm, args.dtype) for sm in args.sm for launch in chosen]
    if args.json:
        print(json.dumps({"kernels": [asdict(each) for each in compiled], "specialised_by_size": by_size}))
        return
    print(f"Triton {triton.__version__}, {args.dtype}. Kernels that another size would add: {len(by_size)}\n")
    print("| GPU | Kernels | Seconds to compile | Most registers | Spilled bytes |\n|---|---|---|---|---|")
    for sm in args.sm:
        own = [each for each in compiled if each.sm == sm]
        print(
            f"| SM{sm} | {len(own)} | {sum(each.seconds for each in own):.1f} "
            f"| {max(each.registers for each in own)} | {sum(each.spilled_bytes for each in own)} |"
        )


if __name__ == "__main__":
    main()
