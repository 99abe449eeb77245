"""Checks halovae on this machine's GPU, and writes a report as it goes.

It runs released architectures against eager PyTorch, times each of their kernels and convolutions, and runs the tests
that have the mark `gpu`. Without --quick, it requires every backend, and compares them with diffusers and other tools.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu_check import widths
from benchmarks.gpu_check.cases import CASES, RELEASED
from benchmarks.gpu_check.report import Report
from halovae._util.devices import describe_host

_QUICK_SECONDS = 9 * 60 - 10  # this process takes some to start
_MOST_WORKERS = 12  # each takes memory on the GPU
_BENCHMARKS = [
    "seedvr2",
    "seedvr2 --part encoder",
    "wan2.1",
    "wan2.1 --part encoder",
    "wan2.2",
    "wan2.2 --part encoder",
    "flux --size 1024x1024",
    "h3 --arms eager torch.compile halovae,backend=triton",
]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="end within 9 minutes, and need no optional package")
    parser.add_argument("-o", "--out", type=Path, default=Path("gpu-report/report.md"))
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(RELEASED))
    parser.add_argument("--tests", nargs="+", default=["tests"], help="the files of GPU tests to run")
    parser.add_argument("--benchmark-flags", default="", help='for a smaller GPU, such as "--size 480x832"')
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "there is no CUDA device; `python -m halovae doctor` says why\n")
    return args


def tests_command(tests: list[str], is_quick: bool) -> list[str]:
    """The quick check leaves out the tests that need the hub, or the GPU to themselves."""
    command = ["-m", "pytest", *tests, "-q", "--tb=short", "--continue-on-collection-errors"]
    if is_quick:
        workers = ["--numprocesses=logical", f"--maxprocesses={_MOST_WORKERS}", "--dist=worksteal"]
        return [*command, "-m", "gpu and not exhaustive", *workers]
    return [*command, "-m", "gpu", "--require-backends"]


def main() -> int:
    args = _parse_arguments()
    report = Report(args.out, _QUICK_SECONDS if args.quick else None)
    host = describe_host(torch.device("cuda"))
    report.write(f"# halovae on {host['hardware']}\n\n{host['versions']}")
    with tempfile.TemporaryDirectory() as folder:

        def for_each_model(program: str, *flags: str) -> list[list[str]]:
            return [["-m", f"{__package__}.{program}", name, f"{folder}/{name}", *flags] for name in args.models]

        report.section("Exports", for_each_model("cases"), at_once=True)
        report.section("Released widths against eager PyTorch", for_each_model("widths"), widths.HEADER)
        report.section("Each launch against its prediction", for_each_model("launches"), header="")
        if not args.quick:
            report.section("The same with cuDNN's timing", for_each_model("launches", "--cudnn-timing"), header="")
    report.section("The GPU tests", [tests_command(args.tests, args.quick)])
    if not args.quick:
        report.section("The backends", [["-m", "halovae", "doctor"]])
        benchmarks = [shlex.split(f"-m benchmarks.compare {each} {args.benchmark_flags}") for each in _BENCHMARKS]
        report.section("Benchmarks", benchmarks)
    print(f"wrote {args.out}; {report.failures} programs failed")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
