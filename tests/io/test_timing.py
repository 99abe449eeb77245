"""Telling even clips from uneven ones, and what their timestamps cost."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from halovae.io.latents import FORMAT, Provenance, write_latents
from halovae.io.latents.reader import open_latents
from halovae.io.timing import Clock

NTSC = Fraction(30000, 1001)


def timing_of(times, stated, duration=Fraction(1, 30)):
    clock = Clock()
    for time in times:
        clock.add(time, duration)
    return clock.finish([stated])


@pytest.mark.parametrize("first", [0, 7, 1234])
@pytest.mark.parametrize("stated", [NTSC, Fraction(30), Fraction(1000)])
def test_rounding_to_milliseconds_is_even_whatever_the_header_says(first, stated):
    assert timing_of((round(index / NTSC, 3) for index in range(first, first + 500)), stated) == (NTSC, None)


def test_one_frame_that_is_a_millisecond_late_is_uneven():
    rate, timestamps = timing_of((index / NTSC + Fraction(index == 77, 1000) for index in range(100)), NTSC)
    assert rate == NTSC and timestamps[77] == round(77 / NTSC * 10**6) + 1000


def test_a_clock_that_starts_anew_goes_on():
    assert timing_of([Fraction(index, 30) for index in (*range(50, 90), *range(20))], Fraction(30)) == (30, None)


def test_a_million_timestamps_cost_under_16_mb(tmp_path):
    frames = 1_000_000
    timestamps = np.random.default_rng(0).integers(1, 10**6, frames + 1).cumsum()
    timestamps -= timestamps[0]
    origin, latents = Provenance(FORMAT, "vae", "wan", frames, 8, 8, (30, 1)), [torch.ones(1, 4, 3, 1, 1)]
    write_latents(tmp_path / "even.safetensors", latents, lambda: origin, image=False)
    write_latents(tmp_path / "z.safetensors", latents, lambda: origin, image=False, timestamps=lambda: timestamps)
    assert (tmp_path / "z.safetensors").stat().st_size - (tmp_path / "even.safetensors").stat().st_size < 16e6
    stored = open_latents(tmp_path / "z.safetensors")
    assert np.array_equal(stored.timestamps, timestamps) and torch.equal(stored.read((slice(None),)), latents[0])
