"""halovae beside its peers, on a full-size model with seeded weights. Arms take turns, and every output is checked.

An arm is a name and options: eager, or halovae,backend=torch,compile=1,tiles=4,off=winograd-4+first-frame.
"""

import argparse
import copy
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.arms import ARMS, Case, Run, Unavailable, eager
from benchmarks.seeded import SEEDED_MODELS
from halovae._util.devices import describe_host, full_precision
from halovae._util.quantities import parse_size
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.errors import BackendError
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.tools.measuring import seconds

DEFAULT_FRAMES = 17
DEFAULT_FRAMES_BY_MODEL = {"flux": 1, "qwen-image": 1, "qwen-image2.1": 1, "taesd": 1, "dc-ae": 1, "h3": 22}


@dataclass
class Measurement:
    """What was measured of one arm."""

    spec: str  # its name and options, as on the command line
    error: float
    first_seconds: float | None  # None if it was already warm
    warm_seconds: list[float] = field(default_factory=list)


def default_arms(device: str) -> list[str]:
    peers = [name for name in ARMS if name != "halovae"]
    if device == "cpu":
        return [*peers, "halovae,backend=onnxruntime"]
    backends = ["triton", "torch", "torch,compile=1", "onnxruntime"]
    backends += [name for name, module in TENSORRT_MODULES.items() if importlib.util.find_spec(module)]
    return peers + [f"halovae,backend={backend}" for backend in backends]


def eager_arm_is_reference(case: Case) -> bool:
    return case.device == "cpu" and case.dtype == "float32"


def reference(case: Case) -> torch.Tensor:
    """Returns the eager model's result in float32."""
    if eager_arm_is_reference(case):
        return eager(case)()
    shared_model, _ = case.models()
    model = copy.deepcopy(shared_model).to(case.device)
    x = case.input().float()
    with full_precision():
        return model.run_in_chunks(case.part, x)  # the whole clip would not fit on a GPU


def parse_spec(spec: str) -> tuple[str, dict[str, int | str]]:
    """Returns the name and the options in text such as halovae,backend=torch,tiles=4."""
    name, *settings = spec.split(",")
    options: dict[str, int | str] = {}
    for setting in settings:
        key, value = setting.split("=")
        options[key] = int(value) if value.isdigit() else value
    return name, options


def prepare(case: Case, spec: str, expected: torch.Tensor) -> tuple[Run, Measurement]:
    """Sets an arm up, and times and checks its first run."""
    device = torch.device(case.device)
    name, options = parse_spec(spec)
    run = ARMS[name](case, **options)
    if spec == "eager" and eager_arm_is_reference(case):  # it has just run, to give `expected`
        return run, Measurement(spec, error=0.0, first_seconds=None)
    started = time.perf_counter()
    error = relative_error(run().to(device), expected)
    first_seconds = time.perf_counter() - started
    release_gpu_memory(run, device)
    return run, Measurement(spec, error, first_seconds)


def release_gpu_memory(run: Run, device: torch.device) -> None:
    """Makes room for the next arm. One that keeps memory between its runs has a `rest` method that frees it."""
    if device.type != "cuda":
        return
    if hasattr(run, "rest"):
        run.rest()
    torch.cuda.empty_cache()


def time_once(run: Run, device: torch.device) -> float:
    if device.type == "cuda":
        run()  # not timed, since it allocates the memory that was released
    elapsed = seconds(run, device)
    release_gpu_memory(run, device)
    return elapsed


def slower_peers(arms: list[Measurement]) -> list[str]:
    """Returns the specs of all arms but the first, halovae's, and the fastest of the others."""
    peers = [arm for arm in arms[1:] if not arm.spec.startswith("halovae")]
    peers.sort(key=lambda arm: min(arm.warm_seconds))
    return [arm.spec for arm in peers[1:]]


def print_table(case: Case, arms: list[Measurement]) -> None:
    host = describe_host(torch.device(case.device))
    height, width = case.size
    print(f"\n{case.model} {case.part}, {case.frames}x{height}x{width}, {case.dtype}, {host['hardware']}")
    print(f"{host['versions']}\n")
    print("| Arm | First s | Runs | Median s | Range | Speed | Error |")
    print("|---|---|---|---|---|---|---|")
    for arm in arms:
        first = "" if arm.first_seconds is None else f"{arm.first_seconds:.1f}"
        median = statistics.median(arm.warm_seconds)
        spread = f"{min(arm.warm_seconds):.3f}-{max(arm.warm_seconds):.3f}"
        speed = statistics.median(arms[0].warm_seconds) / median
        error = f"{arm.error:.1e}"
        if arm.error > TOLERANCES[case.dtype]:
            error += " WRONG"
        print(f"| {arm.spec} | {first} | {len(arm.warm_seconds)} | {median:.3f} | {spread} | {speed:.2f}x | {error} |")


def compare(case: Case, specs: list[str], repeats: int, screen: bool) -> bool:
    """Times the arms and prints their table. Returns whether every arm that ran was right."""
    expected = reference(case)
    runs: dict[str, Run] = {}
    measurements: dict[str, Measurement] = {}
    reasons_not_run: dict[str, str] = {}
    for spec in specs:
        try:
            runs[spec], measurements[spec] = prepare(case, spec, expected)
        except (Unavailable, ImportError, BackendError) as error:
            reasons_not_run[spec] = str(error)
        print(f"prepared {spec}", file=sys.stderr, flush=True)

    for _ in range(repeats):
        for spec, run in runs.items():
            measurements[spec].warm_seconds.append(time_once(run, torch.device(case.device)))
        if screen:
            for spec in slower_peers([measurements[spec] for spec in runs]):
                del runs[spec]

    arms = list(measurements.values())
    print_table(case, arms)
    print(flush=True)
    for spec, reason in reasons_not_run.items():
        print(f"Not run: {spec} ({reason}).", flush=True)
    return all(arm.error <= TOLERANCES[case.dtype] for arm in arms)


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SEEDED_MODELS)
    parser.add_argument("--part", choices=("encoder", "decoder"), default="decoder")
    parser.add_argument("--frames", type=int, help="default: 17; 22 for h3, and 1 for an image model")
    parser.add_argument("--size", type=parse_size, default=(720, 1280) if on_gpu else (128, 128))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if on_gpu else "cpu")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float16" if on_gpu else "float32")
    parser.add_argument("--arms", nargs="+", help=f"from {', '.join(ARMS)}; speeds are relative to the first")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--screen", action="store_true", help="after one round, keep only the fastest other peer")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep exports, and to find them next time")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = 64  # diffusers' caches change shape over the first chunks
    frames = args.frames if args.frames else DEFAULT_FRAMES_BY_MODEL.get(args.model, DEFAULT_FRAMES)
    specs = default_arms(args.device) if args.arms is None else args.arms
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["TRITON_CACHE_DIR"] = str(Path(temporary, "triton"))  # so that a first call compiles its kernels
        folder = Path(temporary) if args.keep is None else args.keep.absolute()
        folder.mkdir(parents=True, exist_ok=True)
        case = Case(args.model, args.part, frames, args.size, args.device, args.dtype, folder)
        all_right = compare(case, specs, args.repeats, args.screen)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
