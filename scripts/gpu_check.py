"""Run the GPU tests and the benchmarks, and write one report that can be sent in."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from halovae._util.files import write_atomically

ROOT = Path(__file__).parent.parent
COMMANDS = [
    "-m halovae doctor",
    "-m pytest -m gpu -q --tb=short",
    "scripts/benchmark.py seedvr2",
    "scripts/benchmark.py seedvr2 --part encoder",
    "scripts/benchmark.py wan2.1",
    "scripts/benchmark.py flux --size 1024x1024",
    "scripts/benchmark.py h3 --arms eager halovae,backend=triton",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--out", type=Path, default=Path("gpu-report/report.md"))
    parser.add_argument("--benchmark-flags", default="", help='for a smaller GPU, such as "--size 480x832"')
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "there is no CUDA device; `halovae doctor` says why\n")
    report, failures = "# halovae GPU check\n", 0
    for command in COMMANDS:
        words = shlex.split(command) + shlex.split(args.benchmark_flags) * ("benchmark" in command)
        print(f"running {shlex.join(words)}", flush=True)
        done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True, check=False)
        failures += bool(done.returncode)
        printed = done.stdout + (done.stderr[-4000:] if done.returncode else "")
        report += f"\n## python {shlex.join(words)}\n\nExit code {done.returncode}.\n\n```\n{printed.strip()}\n```\n"
        write_atomically(args.out, report.encode())  # after each, so that an interrupt loses nothing
    print(f"wrote {args.out}; {failures} of {len(COMMANDS)} steps failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
