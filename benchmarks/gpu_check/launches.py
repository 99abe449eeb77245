"""The measured time of each kernel and each convolution in one request, beside the least that an H100 needs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

import halovae
from benchmarks.costs import H100, least_work
from benchmarks.dry_run import NO_WORK, Launch
from benchmarks.gpu_check.cases import CASES, case_parser
from benchmarks.gpu_check.widths import run_part

# The GPU idles for this long before each launch, so that the host has enqueued it by the time that the clock starts.
_HEAD_START_CYCLES = 1_000_000


@dataclass
class _Timed:
    title: tuple[str, str]  # the launch's name and shapes
    least_seconds: float  # for its bytes or its arithmetic
    start: torch.cuda.Event
    end: torch.cuda.Event


class _Timer(TorchDispatchMode):
    """Times torch's operators, and whatever else is given to `run`."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[_Timed] = []

    def run(self, launch: Launch, work: Callable[[], Any]) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        result = work()
        end.record()
        launch.result = None if launch.kernel is not None else result
        least_seconds = max(H100.bounds(least_work(launch)).values())
        self.launches.append(_Timed((launch.name, _shapes(launch)), least_seconds, start, end))
        return result

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if function.is_view or name in NO_WORK:
            return function(*args, **kwargs)
        launch = Launch("attention", args[:3], {}) if "attention" in name else Launch(name, args, kwargs)
        return self.run(launch, lambda: function(*args, **kwargs))


@contextmanager
def _timing() -> Iterator[list[_Timed]]:
    timer, run_kernel = _Timer(), JITFunction.run

    def timed(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return timer.run(Launch(kernel.fn.__name__, args, kwargs, kernel), lambda: run_kernel(kernel, *args, **kwargs))

    with mock.patch.object(JITFunction, "run", timed), timer:
        yield timer.launches


def _shapes(launch: Launch) -> str:
    """Returns the shapes of a product's two operands, or of any other launch's largest tensor."""
    tensors = [leaf for leaf in pytree.tree_leaves((launch.args, launch.kwargs)) if isinstance(leaf, Tensor)]
    is_a_product = launch.name in ("convolution", "mm", "bmm", "attention")
    shown = tensors[:2] if is_a_product else sorted(tensors, key=Tensor.numel)[-1:]
    return " by ".join("x".join(map(str, tensor.shape)) for tensor in shown)


def _print_table(launches: list[_Timed]) -> None:
    by_title: dict[tuple[str, str], list[_Timed]] = defaultdict(list)
    for launch in launches:
        by_title[launch.title].append(launch)
    by_title["all", ""] = launches
    rows = []
    for (name, shapes), group in by_title.items():
        measured = sum(launch.start.elapsed_time(launch.end) for launch in group)
        least = 1000 * sum(launch.least_seconds for launch in group)
        rows.append((measured, f"| {name} | {shapes} | {len(group)} | {measured:.3f} | {least:.3f} |"))
    print("| Launch | Shapes | Count | Measured ms | Least ms on an H100 |\n|---|---|---|---|---|")
    for _, row in sorted(rows, reverse=True):
        print(row)


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--cudnn-timing", action="store_true", help="let cuDNN choose by timing its algorithms")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = args.cudnn_timing
    case = CASES[args.model]
    with torch.device("meta"):
        model = case.make()
    with halovae.load(args.bundle, backend="triton") as vae:
        for part in case.parts:
            x = case.input(model, part).to(vae.device, vae.dtype)
            run_part(vae, part, x)
            with _timing() as launches:
                run_part(vae, part, x)
            torch.cuda.synchronize()
            vae.release()
            print(f"\n### {args.model} {part}, {case}\n")
            _print_table(launches)


if __name__ == "__main__":
    main()
