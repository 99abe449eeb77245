"""halovae beside its peers, on a full-size model with seeded weights. Arms take turns, and every output is checked.

An arm is a name and options: eager, or halovae,backend=torch,compile=1,tiles=4,off=winograd-4+first-frame.
"""

import argparse
import copy
import functools
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from arms import ARMS, Case, Run, Unavailable, eager, in_chunks
from seeded import MODELS

from halovae._util.units import parse_size
from halovae.errors import BackendError
from halovae.runtime.backends.torch.backend import full_precision
from halovae.tools.environment import describe_host
from halovae.tools.measuring import seconds
from halovae.tools.validation.metrics import TOLERANCES, relative_error


def default_arms(device: str) -> list[str]:
    peers = [name for name in ARMS if name != "halovae"]
    if device == "cpu":
        return [*peers, "halovae,backend=onnxruntime"]
    # Polygraphy serves one TensorRT per process.
    engines = [name for name in ("tensorrt", "tensorrt-rtx") if importlib.util.find_spec(name.replace("-", "_"))][:1]
    backends = ("triton", "torch", "torch,compile=1", "onnxruntime", *engines)
    return [*peers, *(f"halovae,backend={name}" for name in backends)]


def reference(case: Case) -> torch.Tensor:
    """In float32. On a GPU the whole clip would not fit, and the eager model's chunks give the same."""
    if (case.device, case.dtype) == ("cpu", "float32"):
        return eager(case)()
    model = copy.deepcopy(case.models()[0]).to(case.device)
    with full_precision():
        if model.traits.windows is not None:
            return model.run(case.part, case.input().float())
        return in_chunks(functools.partial(model.run_chunk, case.part), case.chunks(case.input().float()))


def compare(case: Case, specs: list[str], repeats: int, screen: bool) -> bool:
    """Print the table. True if every arm that ran was right."""
    device, expected = torch.device(case.device), reference(case)
    runs: dict[str, Run] = {}
    errors, first_seconds, skipped = {}, {}, {}
    for spec in specs:
        name, *settings = spec.split(",")
        options = {key: int(v) if v.isdigit() else v for key, v in (setting.split("=") for setting in settings)}
        try:
            run = ARMS[name](case, **options)
            is_reference = spec == "eager" and (case.device, case.dtype) == ("cpu", "float32")  # and so already warm
            started = time.perf_counter()
            errors[spec] = 0.0 if is_reference else relative_error(run().to(device), expected)
            first_seconds[spec] = "" if is_reference else f"{time.perf_counter() - started:.1f}"
            runs[spec] = run
            _rest(run, device)
        except (Unavailable, ImportError, BackendError) as error:
            skipped[spec] = str(error)
        print(f"prepared {spec}", file=sys.stderr, flush=True)
    times: dict[str, list[float]] = {spec: [] for spec in runs}
    for _ in range(repeats):
        for spec, run in runs.items():
            if device.type == "cuda":
                run()  # takes its memory again
            times[spec].append(seconds(run, device))
            _rest(run, device)
        if screen:
            peers = [spec for spec in list(runs)[1:] if not spec.startswith("halovae")]
            for spec in sorted(peers, key=lambda spec: min(times[spec]))[1:]:
                del runs[spec]

    host = describe_host(device)
    print(f"\n{case.model} {case.part}, {case.frames}x{case.size[0]}x{case.size[1]}, {case.dtype}, {host['hardware']}")
    print(f"{host['versions']}\n\n| Arm | First s | Runs | Median s | Range | Speed | Error |\n{'|---' * 7}|")
    medians = {spec: statistics.median(spent) for spec, spent in times.items()}
    for spec, median in medians.items():
        speed = next(iter(medians.values())) / median
        verdict = f"{errors[spec]:.1e}" + " WRONG" * (errors[spec] > TOLERANCES[case.dtype])
        spread = f"{min(times[spec]):.3f}-{max(times[spec]):.3f}"
        timing = f"{first_seconds[spec]} | {len(times[spec])} | {median:.3f} | {spread}"
        print(f"| {spec} | {timing} | {speed:.2f}x | {verdict} |")
    print("".join(f"\nNot run: {spec} ({reason})." for spec, reason in skipped.items()), flush=True)
    return all(error <= TOLERANCES[case.dtype] for error in errors.values())


def _rest(run: Run, device: torch.device) -> None:
    if device.type == "cuda":
        getattr(run, "rest", lambda: None)()
        torch.cuda.empty_cache()


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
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
    frames = args.frames or {"flux": 1, "qwen-image": 1, "h3": 22}.get(args.model, 17)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["TRITON_CACHE_DIR"] = str(Path(temporary, "triton"))  # so that a first call compiles its kernels
        folder = (args.keep or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        case = Case(args.model, args.part, frames, args.size, args.device, args.dtype, folder)
        return 0 if compare(case, args.arms or default_arms(args.device), args.repeats, args.screen) else 1


if __name__ == "__main__":
    sys.exit(main())
