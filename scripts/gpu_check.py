"""Run the GPU tests and the benchmarks, and write one report that can be sent in."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from halovae._util.files import write_atomically

ROOT = Path(__file__).parent.parent
# Arguments to python.
CHECKS = [
    "-m halovae doctor",
    "-m pytest -m gpu --require-backends -q --tb=short",
]
BENCHMARKS = [
    "scripts/benchmark.py seedvr2",
    "scripts/benchmark.py seedvr2 --part encoder",
    "scripts/benchmark.py wan2.1",
    "scripts/benchmark.py wan2.1 --part encoder",
    "scripts/benchmark.py wan2.2",
    "scripts/benchmark.py wan2.2 --part encoder",
    "scripts/benchmark.py flux --size 1024x1024",
    "scripts/benchmark.py h3 --arms eager torch.compile halovae,backend=triton",
]
STDERR_CHARACTERS = 4000  # how much of the end of a failed step's standard error the report keeps


def report_section(arguments: list[str], finished: subprocess.CompletedProcess[str]) -> str:
    printed = finished.stdout
    if finished.returncode != 0:
        printed += finished.stderr[-STDERR_CHARACTERS:]
    return f"\n## python {shlex.join(arguments)}\n\nExit code {finished.returncode}.\n\n```\n{printed.strip()}\n```\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--out", type=Path, default=Path("gpu-report/report.md"))
    parser.add_argument("--benchmark-flags", default="", help='for a smaller GPU, such as "--size 480x832"')
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "there is no CUDA device; `halovae doctor` says why\n")

    steps = [shlex.split(check) for check in CHECKS]
    steps += [shlex.split(benchmark) + shlex.split(args.benchmark_flags) for benchmark in BENCHMARKS]
    report = "# halovae GPU check\n"
    failures = 0
    for arguments in steps:
        print(f"running {shlex.join(arguments)}", flush=True)
        finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
        if finished.returncode != 0:
            failures += 1
        report += report_section(arguments, finished)
        write_atomically(args.out, report.encode())  # after each step, so that an interrupt loses nothing
    print(f"wrote {args.out}; {failures} of {len(steps)} steps failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
