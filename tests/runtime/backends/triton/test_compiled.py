"""Every kernel at every released width, compiled in both half types. It needs no GPU."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from support import slow

from benchmarks.released import MODELS
from benchmarks.targets import compiling_for
from halovae.bundle.traits import PARTS
from halovae.runtime.backends.triton.kernels.common import chosen

ROOT = Path(__file__).parents[4]
SMALLER_MODELS = [name for name in MODELS if name not in ("ltx2.3", "hunyuan1.5")]
WITH_EVERY_KERNEL = ["flux", "h3", "ltx2.3", "wan2.2"]
# The first has each kernel but the delay line's. The others take minutes. `python -m benchmarks.kernels` does the rest.
TARGETS = [
    pytest.param(("float16", "sm90", ["flux", "h3", "taew2.1", "wan2.2"], ["decoder"]), id="four decoders"),
    slow(("float16", "sm90", SMALLER_MODELS, PARTS), id="float16, sm90"),
    slow(("float16", "sm120", SMALLER_MODELS, PARTS), id="float16, sm120"),
    slow(("bfloat16", "sm80", list(MODELS), PARTS), id="bfloat16, sm80"),
]
STREAMING = {f"{name}_kernel" for name in ("prologue", "epilogue", "copy", "add_norm", "rotary", "gate")}
KERNELS = STREAMING | {f"{name}_kernel" for name in ("moments", "merge", "tile_inputs", "tile_outputs")}
# A thread of these has at least twice the usual loads on their way at once, so fewer threads keep the memory busy.
WITH_BUSY_THREADS = {"epilogue_kernel", "tile_outputs_kernel"}


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return request.param


def compile_heaviest(dtype, targets, models, parts):
    flags = ["--heaviest", "--json", f"--dtype={dtype}", "--targets", *targets, "--models", *models, "--parts", *parts]
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.kernels", *flags], cwd=ROOT))


@pytest.fixture(scope="module")
def report(target):
    dtype, name, models, parts = target
    return compile_heaviest(dtype, [name], models, parts)


def test_every_kernel_compiles_with_no_spill(target, report):
    _, name, models, _ = target
    kernels = KERNELS | {"delay_kernel"} if "ltx2.3" in models else KERNELS
    kernels = kernels | {"modulate_kernel"} if "cogvideox" in models else kernels
    assert {(each["kernel"], each["target"]) for each in report["kernels"]} == {(kernel, name) for kernel in kernels}
    assert [each for each in report["kernels"] if each["spilled_bytes"]] == []


def test_enough_warps_fit_to_hide_the_latency_of_memory(report):
    for each in report["kernels"]:
        assert each["resident_warps"] >= (12 if each["kernel"] in WITH_BUSY_THREADS else 16), each


def test_loads_do_not_wait_behind_stores(report):
    """One such place is where a loop goes round. The compiler unrolls the short loops over pixels and latents."""
    for each in report["kernels"]:
        is_narrow = "CHANNELS" in each["constants"] and each["constants"]["CHANNELS"] <= 16
        assert each["loads_behind_stores"] <= (8 if is_narrow else 2), each


@pytest.mark.parametrize(
    ("targets", "models"),
    [(["gfx942"], ["taesd"]), slow(["sm75", "gfx1100", "gfx1201", "gfx942"], WITH_EVERY_KERNEL)],
    ids=["one model with waves of 64", "every kernel"],
)
def test_turing_and_amd(targets, models):
    kernels = compile_heaviest("float16", targets, models, ["decoder"])["kernels"]
    expected = KERNELS | {"delay_kernel"} if len(models) > 1 else {"prologue_kernel", "epilogue_kernel", "copy_kernel"}
    assert {(each["kernel"], each["target"]) for each in kernels} == set(product(expected, targets))
    for each in kernels:
        assert each["threads"] == (128 if each["kernel"] in WITH_BUSY_THREADS else 256), each


@triton.jit(do_not_specialize=["index"])
def copy_of_one(sources, y, index):
    element = tl.arange(0, 1024)
    tl.store(y + element, tl.load(chosen(sources, index) + element))


@pytest.mark.parametrize(("target", "wide_load"), [("gfx942", "_load_dwordx2 v"), ("sm90", "ld.global.v4.b32")])
def test_a_choice_between_a_small_tensor_and_a_huge_one(target, wide_load):
    """For AMD, Triton addresses tensors of over 2 GiB in another way. The check at load has none so large."""
    small, huge = (torch.empty(size, dtype=torch.float16, device="meta") for size in (1024, 2**31))
    with compiling_for(target):
        code = copy_of_one.run((small, huge), small, 0, grid=(1,), warmup=True).asm
    assert wide_load in code["ptx" if target == "sm90" else "amdgcn"]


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
        if each["constants"].get("AVERAGED"):  # it may gather single elements
            continue
        if elements := activations_read(each["kernel"], each["constants"]):
            assert 16 * each["load_bytes"].count(16) >= 2 * elements / each["threads"], each
            assert each["load_bytes"].count(2) <= 1, each  # a bias
            assert 16 in each["store_bytes"] and 2 not in each["store_bytes"], each
            checked.add(each["kernel"])
    assert checked == STREAMING
