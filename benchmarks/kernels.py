"""Compiles the triton backend's kernels for named GPUs, and reports what the compiler made. It needs no GPU.

The kernels are those that the released architectures launch, specialised by Triton itself from their real arguments.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from torch.utils import _pytree as pytree
from triton.backends.compiler import GPUTarget

from benchmarks.dry_run import DryRun, Launch
from benchmarks.hollow import MODELS, hollow_bundle
from halovae.bundle.dtypes import EXPORT_DTYPES
from halovae.bundle.traits import PARTS, PartName

_SIZE = (720, 1280)
# Sizes that Triton would specialise on if it were allowed to: 1, odd, and a multiple of 16, in latent lines.
_OTHER_LATENT_SIZES = ((1, 1), (2, 3), (7, 13), (16, 32))
# Launches of one kernel that agree in these constants have the same width and the same way of addressing.
_KIND_CONSTANTS = ("CHANNELS", "WIDTH", "COLUMNS", "NORM", "ONES", "SHUFFLE", "SOURCE_ALIGNED", "EDGE_AXIS")


@dataclass
class Compiled:
    kernel: str
    sm: int  # the GPU's compute capability, such as 90
    dtype: str
    constants: dict[str, Any]
    seconds: float
    registers: int
    spilled_bytes: int
    load_bytes: list[int]  # of each load from global memory
    store_bytes: list[int]


class _NamedGpu:
    """As much of a driver as Triton needs to compile. Triton keeps kernels by device, so `sm` is also the device."""

    def __init__(self, sm: int) -> None:
        self.sm = sm

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.sm, warp_size=32)

    def get_current_device(self) -> int:
        return self.sm

    def get_current_stream(self, device: int) -> int:
        return 0


def specialisation(launch: Launch) -> Hashable:
    """Returns what Triton compiles a launch for: its constants, its types, and what it notices in other arguments."""
    device = triton.runtime.driver.active.get_current_device()
    bind_arguments = launch.kernel.device_caches[device][-1]  # Triton's own function, which ends its per-device tuple
    _, specialised_on, _ = bind_arguments(*launch.args, **launch.kwargs)
    return launch.name, str(specialised_on)


def distinct_launches(
    run: DryRun, part: PartName, size: tuple[int, int], batch: int = 1, ranks: int = 1
) -> dict[Hashable, Launch]:
    """Returns one launch for each specialisation of a Triton kernel that the part needs at this size."""
    distinct = {}
    for program_launches in run.launches(part, size, batch, ranks):
        for launch in program_launches:
            if launch.kernel is not None:
                distinct[specialisation(launch)] = launch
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
    for launch in sorted(launches, key=_tensor_count):
        constants = tuple(launch.kwargs.get(name) for name in _KIND_CONSTANTS)
        reads_one_frame = sum(launch.kwargs.get("USED", ())) + len(launch.kwargs.get("PARTS", ())) == 1
        by_kind[launch.name, constants, reads_one_frame] = launch  # it replaces a lighter one
    return list(by_kind.values())


def compile_for(launch: Launch, sm: int, dtype: str) -> Compiled:
    triton.runtime.driver.set_active(_NamedGpu(sm))
    started = time.perf_counter()
    kernel = launch.kernel.run(*launch.args, grid=(1,), warmup=True, **launch.kwargs)
    seconds = time.perf_counter() - started
    resources = _resource_usage(kernel.asm["cubin"])
    return Compiled(
        kernel=launch.name,
        sm=sm,
        dtype=dtype,
        constants=launch.kwargs,
        seconds=seconds,
        registers=resources["REG"],
        spilled_bytes=resources["STACK"],
        load_bytes=_access_bytes(kernel.asm["ptx"], "ld"),
        store_bytes=_access_bytes(kernel.asm["ptx"], "st"),
    )


def _tensor_count(launch: Launch) -> int:
    return sum(isinstance(argument, Tensor) for argument in pytree.tree_leaves(launch.args))


def _resource_usage(cubin: bytes) -> dict[str, int]:
    """Returns the counts that cuobjdump prints for a compiled kernel, as in "REG:80 STACK:0"."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}


def _access_bytes(ptx: str, operation: str) -> list[int]:
    """Returns the bytes of each "ld" or "st" on global memory. `ld.global.v4.b32` moves 4 elements of 32 bits."""
    sizes = []
    for vector_length, bits in re.findall(rf"\b{operation}\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx):
        elements = int(vector_length) if vector_length else 1
        sizes.append(elements * int(bits) // 8)
    return sizes


def _print_table(compiled: Sequence[Compiled], sms: Sequence[int]) -> None:
    print("| GPU | Kernels | Seconds to compile | Most registers | Spilled bytes |")
    print("|---|---|---|---|---|")
    for sm in sms:
        kernels = [kernel for kernel in compiled if kernel.sm == sm]
        seconds = sum(kernel.seconds for kernel in kernels)
        registers = max(kernel.registers for kernel in kernels)
        spilled_bytes = sum(kernel.spilled_bytes for kernel in kernels)
        print(f"| SM{sm} | {len(kernels)} | {seconds:.1f} | {registers} | {spilled_bytes} |")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dtype", choices=EXPORT_DTYPES, default="float16")
    parser.add_argument("--sm", nargs="+", type=int, default=[80, 90, 120])
    parser.add_argument("--heaviest", action="store_true", help="only the heaviest launches of each kernel and width")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET")
    return args


def main() -> None:
    args = _parse_arguments()
    triton.runtime.driver.set_active(_NamedGpu(args.sm[0]))
    launches: dict[Hashable, Launch] = {}
    specialised_by_size: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        triton.knobs.cache.dir = str(Path(folder, "empty-cache"))
        for name in args.models:
            run = DryRun(hollow_bundle(name, args.dtype, Path(folder, name), args.parts))
            tiling = run.manifest.traits.tiling
            size = (tiling.side, tiling.side) if tiling else _SIZE
            for part in args.parts:
                found = distinct_launches(run, part, size)
                if not tiling:
                    found |= distinct_launches(run, part, size, ranks=4)
                specialised_by_size += new_at_other_sizes(run, part, found)
                launches |= found
        chosen = heaviest(launches.values()) if args.heaviest else launches.values()
        compiled = [compile_for(launch, sm, args.dtype) for sm in args.sm for launch in chosen]
    if args.json:
        kernels = [asdict(kernel) for kernel in compiled]
        print(json.dumps({"kernels": kernels, "specialised_by_size": specialised_by_size}))
    else:
        added = len(specialised_by_size)
        print(f"Triton {triton.__version__}, {args.dtype}. Kernels that another size would add: {added}\n")
        _print_table(compiled, args.sm)


if __name__ == "__main__":
    main()
