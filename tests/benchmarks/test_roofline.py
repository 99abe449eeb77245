"""The roofline's counts, on kernels whose counts are known, and what it predicts for the released architectures."""

import sys

import pytest
import torch
import triton
import triton.language as tl
from support import slow

from benchmarks import roofline
from benchmarks.costs import H100, LAUNCH_SECONDS, RTX_4090, Costs, least_work
from benchmarks.dry_run import DryRun, Launch
from benchmarks.hollow import hollow_bundle
from benchmarks.ptx_on_cpu import Fault

BLOCK, BLOCKS = 1024, 4096  # four warps, whose threads have 16 bytes each


@triton.jit
def strided_copy(x, y, STRIDE: tl.constexpr, WIDE: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + index, tl.load(x + (index.to(tl.int64) if WIDE else index) * STRIDE))


@triton.jit
def in_turns(x, y, TURNS: tl.constexpr):
    for turn in tl.static_range(TURNS):
        index = (tl.program_id(0) * TURNS + turn) * 1024 + tl.arange(0, 1024)
        tl.store(y + index, tl.load(x + index))


@triton.jit(do_not_specialize=["trips"])
def roots(x, y, trips):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + index).to(tl.float32)
    while trips > 0:
        for _ in tl.static_range(40):  # too long a body to be unrolled
            value = tl.rsqrt(value)
        trips -= 1
    tl.store(y + index, value.to(tl.float16))


def launch_of(kernel, x=BLOCK * BLOCKS, y=BLOCK * BLOCKS, **arguments):
    x, y = (torch.empty(size, dtype=torch.float16, device="meta") for size in (x, y))
    return Launch(kernel.fn.__name__, (), {"x": x, "y": y, "enable_fp_fusion": True, **arguments}, kernel, (BLOCKS,))


@pytest.mark.parametrize("card", [H100, RTX_4090], ids=lambda card: card.target)
def test_a_plain_copy_takes_the_time_of_memory(card):
    launch = launch_of(strided_copy, STRIDE=1, WIDE=False)
    work = Costs(card).work(launch)
    assert work.memory_bytes == work.l2_bytes == 4 * BLOCK * BLOCKS
    assert card.seconds(work) == work.memory_bytes / card.memory_rate + LAUNCH_SECONDS
    assert (work.special, work.sass.loads_behind_stores) == (0, 0)
    assert 4 < work.instructions / (4 * BLOCKS) < 40


def test_a_gather_takes_a_whole_sector_for_each_element():
    work = Costs(H100).work(launch_of(strided_copy, x=64 * BLOCK * BLOCKS, STRIDE=64, WIDE=False))
    assert work.l2_bytes == (32 + 2) * BLOCK * BLOCKS


def test_an_offset_of_too_few_bits_is_caught():
    Costs(H100).work(launch_of(strided_copy, x=2**32, STRIDE=1024, WIDE=True))
    with pytest.raises(Fault, match="outside"):
        Costs(H100).work(launch_of(strided_copy, x=2**32, STRIDE=1024, WIDE=False))


def test_loads_behind_stores_are_counted():
    size = 10 * BLOCK * BLOCKS
    assert Costs(H100).work(launch_of(in_turns, size, size, TURNS=10)).sass.loads_behind_stores == 9


@pytest.mark.parametrize("trips", [1, 5])
def test_a_loop_counts_as_often_as_it_runs(trips):
    work = Costs(H100).work(launch_of(roots, trips=trips))
    assert work.special == trips * 40 * BLOCK * BLOCKS / 32
    bounds = H100.bounds(work)
    assert max(bounds, key=bounds.get) == "special"


def test_a_product_takes_the_longer_of_its_arithmetic_and_its_traffic():
    def product(side):
        x, weight, y = (torch.empty(rows, side, dtype=torch.float16, device="meta") for rows in (10**6, side, 10**6))
        return H100.seconds(least_work(Launch("mm", (x, weight), {}, result=y))) - LAUNCH_SECONDS

    assert product(64) == pytest.approx(2 * 2 * 64e6 / 3e12, rel=1e-3)
    assert product(2048) == pytest.approx(2 * 2048**2 * 1e6 / 700e12)


@pytest.mark.parametrize(
    ("name", "frames", "size", "seconds"),
    [
        ("flux", 1, (1024, 1024), 0.018),
        slow("wan2.2", 189, (720, 1280), 2.2),
        slow("seedvr2", 81, (720, 1280), 1.5),
        slow("wan2.1", 81, (720, 1280), 0.70),
    ],
)
def test_every_heavy_kernel_of_a_decode_is_bound_by_memory(hollow, name, frames, size, seconds):
    """These are counts of compiled code, and no clock is read."""
    kinds = roofline.predict(DryRun(hollow(name)), Costs(H100), "decoder", frames, size)
    heavy = roofline.heavy_kernels(kinds)
    assert len(heavy) >= 5
    assert [kind for kind in heavy if kind.over_memory > 1.15 or kind.sass.loads_behind_stores > 8] == []
    assert seconds / 2 < sum(kind.seconds for kind in kinds) <= seconds


def test_an_exported_bundle_is_predicted_under_its_folders_name(tmp_path, monkeypatch, capsys):
    hollow_bundle("taesd", "float16", tmp_path / "mine", ["decoder"])
    flags = ["--bundles", str(tmp_path / "mine"), "--parts", "decoder", "--cards", "h100", "--size", "64x96"]
    monkeypatch.setattr(sys, "argv", ["roofline", *flags])
    roofline.main()
    _, _, row = capsys.readouterr().out.splitlines()
    assert row.startswith("| mine | decoder | 1x64x96 | h100 | 124 |")
