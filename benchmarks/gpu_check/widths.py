"""One model on the triton backend against eager PyTorch: its error against float32, and its time in the same type."""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import halovae
from benchmarks.gpu_check.cases import CASES, case_parser
from halovae._util.devices import full_precision
from halovae.bundle.metrics import TOLERANCES, measure
from halovae.bundle.traits import PartName
from halovae.runtime.vae import VAE
from halovae.tools.measuring import seconds

HEADER = """\
| Model | Part | Clip | Type | Error | Eager's error | Allowed | Seconds | Eager's seconds | Speed-up | Peak GiB | |
|---|---|---|---|---|---|---|---|---|---|---|---|"""
_RUNS = 3


def run_part(vae: VAE, part: PartName, x: Tensor) -> Tensor:
    return vae.decode(x) if part == "decoder" else vae.encode(x).moments


def _result_and_seconds(run: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    result = run()
    return result, statistics.median(seconds(run, device) for _ in range(_RUNS))


def main() -> int:
    args = case_parser(__doc__).parse_args()
    case, failures = CASES[args.model], 0
    model = case.model()
    with halovae.load(args.bundle, backend="triton") as vae:
        dtype = str(vae.dtype).removeprefix("torch.")
        model.to(vae.device)
        in_half = model.float_copy().to(vae.dtype)
        for part in case.parts:
            x = case.input(model, part).to(vae.device, vae.dtype)
            with full_precision():
                reference = model.run_in_chunks(part, x.float())
            eagers, eagers_seconds = _result_and_seconds(partial(in_half.run_in_chunks, part, x), vae.device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            result, own_seconds = _result_and_seconds(partial(run_part, vae, part, x), vae.device)
            peak = torch.cuda.max_memory_allocated() - held
            vae.release()

            own, theirs = (measure(model.traits, part, y, reference, dim=3, borders=[]) for y in (result, eagers))
            passed = own.within(TOLERANCES[dtype])
            failures += not passed
            print(
                f"| {args.model} | {part} | {case} | {dtype} | {own.relative_error:.1e} | {theirs.relative_error:.1e} "
                f"| {TOLERANCES[dtype]:.0e} | {own_seconds:.3f} | {eagers_seconds:.3f} "
                f"| {eagers_seconds / own_seconds:.2f} | {peak / 2**30:.1f} | {'pass' if passed else 'FAIL'} |",
                flush=True,
            )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
