"""Every kernel at every released width, compiled in both half types. It needs no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import slow

from benchmarks.hollow import MODELS
from halovae.bundle.traits import PARTS

ROOT = Path(__file__).parents[4]
THREADS = 256
SMALLER_MODELS = [name for name in MODELS if name not in ("ltx2.3", "hunyuan1.5")]
# The first has each kernel but the delay line's. The others take minutes. `python -m benchmarks.kernels` does the rest.
TARGETS = [
    pytest.param(("float16", 90, ["flux", "h3"], ["decoder"]), id="float16, SM90, two decoders"),
    slow(("float16", 90, SMALLER_MODELS, PARTS), id="float16, SM90"),
    slow(("float16", 120, SMALLER_MODELS, PARTS), id="float16, SM120"),
    slow(("bfloat16", 80, list(MODELS), PARTS), id="bfloat16, SM80"),
]
STREAMING = {f"{name}_kernel" for name in ("prologue", "epilogue", "copy", "add_norm", "rotary", "gate")}
KERNELS = STREAMING | {f"{name}_kernel" for name in ("moments", "merge", "tile_inputs", "tile_outputs")}


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def report(target):
    dtype, sm, models, parts = target
    flags = ["--heaviest", "--json", f"--dtype={dtype}", f"--sm={sm}", "--models", *models, "--parts", *parts]
    command = [sys.executable, "-m", "benchmarks.kernels", *flags]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def test_every_kernel_compiles_with_no_spill(target, report):
    _, sm, models, _ = target
    kernels = KERNELS | {"delay_kernel"} if "ltx2.3" in models else KERNELS
    assert {(each["kernel"], each["sm"]) for each in report["kernels"]} == {(kernel, sm) for kernel in kernels}
    assert [each for each in report["kernels"] if each["spilled_bytes"]] == []


def test_a_new_size_makes_no_new_specialisation(report):
    assert report["specialised_by_size"] == []


def activations_read(kernel, constants):
    """Returns how many 16-bit elements a program reads at least, or None if they do not lie in runs of eight."""
    if kernel == "prologue_kernel" and constants["CHANNELS"] % 8 == 0:
        return sum(constants["USED"]) * constants["BLOCK_PIXELS"] * constants["BLOCK_CHANNELS"]
    if kernel == "epilogue_kernel" and constants["CHANNELS"] % 8 == 0:
        lanes = constants["BLOCK_GROUPS"] * constants["GROUP_LANES"]
        return len(constants["PARTS"]) * constants["BLOCK_PIXELS"] * lanes
    if kernel in ("add_norm_kernel", "gate_kernel"):
        return 2 * constants["BLOCK_TOKENS"] * constants["BLOCK_WIDTH"]
    if kernel == "rotary_kernel":
        return 2 * constants["BLOCK_ROWS"] * constants["BLOCK_WIDTH"]
    if kernel == "copy_kernel" and constants["SOURCE_ALIGNED"]:
        return constants["BLOCK_ROWS"] * constants["BLOCK_COLUMNS"]
    return None


def test_activations_move_16_bytes_at_a_time(report):
    checked = set()
    for each in report["kernels"]:
        if elements := activations_read(each["kernel"], each["constants"]):
            assert 16 * each["load_bytes"].count(16) >= 2 * elements / THREADS, each
            assert each["load_bytes"].count(2) <= 1, each  # a bias
            assert 16 in each["store_bytes"] and 2 not in each["store_bytes"], each
            checked.add(each["kernel"])
    assert checked == STREAMING
