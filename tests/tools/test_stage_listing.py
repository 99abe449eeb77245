"""`halovae inspect --stage` and `--backend`."""

import json
import re
import shutil

from support import DATA

from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.exporters.rewrites.table import REWRITES


def inspect(capsys, *words):
    assert main(["inspect", *map(str, words)]) == 0
    return capsys.readouterr().out


def test_a_stage_by_its_title(exported, capsys):
    printed = inspect(capsys, exported("float16"), "--stage", "up_blocks.3.resnets.1.conv2")
    first, steady, *long = printed.split("\n\n")
    assert [listing.splitlines()[0].split()[-1] for listing in long] == ["steady-2", "steady-4"]
    assert first.splitlines()[0].endswith("in decoder first")
    assert steady.splitlines()[0].endswith("in decoder second, decoder steady")
    calls = re.findall(r"^  (\w+)\(", steady, re.MULTILINE)
    assert calls == ["Prologue", *["Conv"] * 6, "Epilogue"]
    assert "norm=group" in steady and "residual=in" in steady and "float16[4*n, 8, 8*h, 8*w]" in steady
    assert max(map(len, steady.splitlines())) <= 120


def test_a_stage_by_its_hash(bundle, capsys):
    key, stage = next(iter(Bundle(bundle).part("encoder").stages.items()))
    listings = json.loads(inspect(capsys, bundle, "--stage", key[:8], "--json"))
    assert list(listings) == [key] and listings[key][0].startswith(stage.title)


def test_format_1_and_an_unknown_stage(tmp_path, capsys):
    shutil.unpack_archive(DATA / "format1/bundle.tar.xz", tmp_path, filter="data")
    assert "Sigmoid(" in inspect(capsys, tmp_path, "--stage", "decoder.conv_out")
    assert main(["inspect", str(tmp_path), "--stage", "nowhere"]) == 3
    assert "its stages are encoder.conv_in" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path), "--backend", "triton"]) == 4


def memory_by_backend(capsys, bundle):
    for flag in ([], ["--backend", "torch"], ["--backend", "triton"]):
        report = json.loads(inspect(capsys, bundle, "--size", "64x64", "--json", *flag))
        yield report["parts"]["decoder"]["memory"]


def test_memory_by_backend(exported, capsys):
    without_long_chunks = exported("float16", parts=("decoder",), rewrites=tuple(set(REWRITES) - {"winograd-4"}))
    plain, torch, triton = memory_by_backend(capsys, without_long_chunks)
    assert triton["scratch"] < torch["scratch"] == plain["scratch"]
    assert triton["weights"] == torch["weights"] < plain["weights"]


def test_memory_counts_the_long_chunks_of_a_backend_that_takes_them(exported, capsys):
    plain, torch, triton = memory_by_backend(capsys, exported("float16"))
    assert triton["scratch"] < torch["scratch"]
    assert 3 * plain["scratch"] < torch["scratch"] < 5 * plain["scratch"]  # it takes four latent frames at a time
