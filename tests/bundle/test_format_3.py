"""What release 0.2.0 wrote: bundles of format 3, latent files of format 2 and a ledger of format 1.

These files are never written again. The expected values are diffusers' own.
"""

import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from data_sets import versions
from media_files import played
from safetensors.torch import load_file
from support import DATA, cli, error, run_part, slow

import halovae
from halovae.bundle.folder import Bundle


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format3")
    shutil.unpack_archive(DATA / "format3/bundles.tar.xz", folder, filter="data")
    return folder


@pytest.mark.parametrize(
    ("name", "tolerance"), [("converted", 1e-2), ("cogvideox", 1e-4), slow("hunyuan1.0", 1e-4), slow("mochi", 1e-4)]
)
def test_the_bundles_still_run(bundles, name, tolerance):
    """They have wide halos and sums in float16, segments with caches and with fades, and a store for each band."""
    known = load_file(DATA / "format3/expected.safetensors")
    assert Bundle(bundles / name).manifest.format == 3
    with halovae.load(bundles / name, backend="torch", device="cpu", tiles=2) as vae:
        (part,) = vae.info.parts
        assert error(run_part(vae, part, known[f"{name}.input"]), known[f"{name}.result"]) < tolerance


@pytest.fixture
def data_set(tmp_path):
    """A folder with a finished run of `encode-all`, and its bundle."""
    shutil.unpack_archive(DATA / "format1/bundle.tar.xz", tmp_path / "bundle", filter="data")
    shutil.unpack_archive(DATA / "format3/data_set.tar.xz", tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "out/.halovae/ledger.sqlite")) as ledger:
        rows = ledger.execute("SELECT name, source_stamp, output, output_stamp FROM files").fetchall()
    for name, source_stamp, output, output_stamp in rows:  # an archive rounds the times that these have
        for path, stamp in ((f"in/{name.decode()}", source_stamp), (f"out/{output.decode()}", output_stamp)):
            os.utime(tmp_path / path, ns=(int(stamp.split()[1]),) * 2)
    return tmp_path


def test_a_finished_data_set_stays_finished(data_set):
    before = versions(data_set / "out")
    assert cli("encode-all", data_set / "bundle", data_set / "in", "-o", data_set / "out") == 0
    assert len(before) == 2 and versions(data_set / "out") == before


def test_a_latent_file_keeps_its_pixels_and_its_uneven_times(data_set):
    with halovae.load(data_set / "bundle", backend="torch", device="cpu") as vae:
        halovae.decode_file(vae, data_set / "out/clip.mkv.safetensors", data_set / "out.mkv", codec="ffv1")
    (found, *_), (expected, *_) = played(data_set / "out.mkv"), played(DATA / "format3/decoded.mkv")
    assert [frame.time for frame in found] == [0, 0.04, 0.1, 0.12, 0.2, 0.24]
    for ours, theirs in zip(found, expected, strict=True):
        samples = [frame.to_ndarray(format="rgb24").astype(int) for frame in (ours, theirs)]
        assert np.abs(samples[0] - samples[1]).max() <= 1  # another CPU may round a value the other way
