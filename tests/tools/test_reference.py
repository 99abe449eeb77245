"""What a validation compares with, and what its report says about the run."""

import copy
import json
import sys
from datetime import UTC, datetime, timedelta

import families
import psutil
import pytest
from safetensors.torch import save_file
from support import TINY, file_size_limit, noise, slow_except

import halovae
from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.errors import InputError, OutputError
from halovae.io.media import write_clip

SMALL = {"size": (32, 48), "frames": 1, "backend": "torch", "device": "cpu"}


@pytest.mark.parametrize("name", slow_except(families.CONFIGS, "wan2.1", "flux2", "taesd", "ltx0.9.5"))
def test_a_diffusers_folder_is_run_by_diffusers(family_bundle, name):
    bundle = family_bundle(name)
    report = halovae.validate(bundle, checkpoint=bundle.with_name("vae"), **SMALL | {"size": (64, 96)})
    assert report.passed, report
    assert f"reference source, reference_class {families.CONFIGS[name][0]}" in str(report)


def test_a_live_module_shows_what_halovaes_own_model_cannot(family_bundle):
    module = copy.deepcopy(families.reference("sdxl"))
    module.decoder.conv_in.padding_mode = "replicate"
    report = halovae.validate(family_bundle("sdxl"), checkpoint=module, **SMALL)
    encoder, decoder = report.comparisons
    assert encoder.passed and not decoder.passed and "eager model is itself off" in decoder.diagnosis

    blind = halovae.validate(family_bundle("sdxl"), checkpoint=module, reference="halovae", **SMALL)
    assert blind.passed and blind.setup["reference"] == "halovae"


def test_a_wrong_assumption_is_printed_and_is_caught_by_the_folder(family_bundle, tmp_path, capsys):
    """The bare file cannot say that its norms have 2 groups."""
    module = families.randomised(type(families.reference("sdxl"))(block_out_channels=[32], norm_num_groups=2))
    module.save_pretrained(tmp_path / "vae")
    save_file(module.state_dict(), tmp_path / "bare.safetensors")
    bare, folder, bundle = (str(tmp_path / name) for name in ("bare.safetensors", "vae", "bundle"))
    assert main(["export", bare, "-o", bundle, "--dtype", "float32", "--parts", "decoder", "--whole"]) == 0
    assert "norm_num_groups=32" in capsys.readouterr().err

    flags = ["--size", "8x8", "--device", "cpu"]
    assert main(["validate", bundle, "--checkpoint", bare, *flags]) == 0
    assert "not checked, since the reference assumes it too: norm_num_groups=32" in capsys.readouterr().out
    assert main(["validate", bundle, "--checkpoint", folder, *flags]) == 1
    assert main(["validate", bundle, "--checkpoint", bare, "--reference", "source", *flags]) == 3


def test_without_diffusers_the_reference_is_our_own_and_says_so(family_bundle, monkeypatch, caplog):
    bundle = family_bundle("flux1")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    report = halovae.validate(bundle, checkpoint=bundle.with_name("vae"), **SMALL)
    assert report.setup["reference"] == "halovae" and "diffusers is not installed" in caplog.text
    with pytest.raises(halovae.HalovaeError, match="diffusers is not installed"):
        halovae.validate(bundle, checkpoint=bundle.with_name("vae"), reference="source", **SMALL)


def test_a_bare_file_has_no_code_of_its_own(bundle):
    with pytest.raises(InputError, match="needs a live module or a diffusers folder"):
        halovae.validate(bundle, checkpoint=TINY, reference="source")


def test_the_report_names_its_run(bundle, tmp_path):
    write_clip(tmp_path / "a still.png", noise(1, 32, 48, 3).sigmoid().numpy(), None)
    report = halovae.validate(
        bundle, checkpoint=TINY, input=tmp_path / "a still.png", tiles=2, report=tmp_path, **SMALL
    )
    facts = json.loads((tmp_path / "report.json").read_text())
    assert (facts["bundle"], facts["bundle_id"]) == (str(bundle), Bundle(bundle).id)
    assert (facts["checkpoint"], facts["input"], facts["tiles"]) == (str(TINY), str(tmp_path / "a still.png"), 2)
    assert abs(datetime.now(UTC) - datetime.fromisoformat(facts["date"])) < timedelta(hours=1)
    for text in (str(report), (tmp_path / "index.html").read_text()):
        assert all(facts[key] in text for key in ("bundle", "checkpoint", "input", "date")) and "tiles" in text


def test_a_report_on_a_full_disk(bundle, tmp_path):
    with pytest.raises(OutputError, match=r"index\.html"), file_size_limit(100):
        halovae.validate(bundle, checkpoint=TINY, report=tmp_path, **SMALL)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to refuse memory")
@pytest.mark.parametrize("size", ["2048x2048", "200000x200000"], ids=["the reference", "the input"])
def test_a_clip_too_large_for_memory(bundle, monkeypatch, capsys, size):
    monkeypatch.setattr("halovae.tools.validation.reference.available_bytes", lambda device: 2**29)
    limit = psutil.Process().rlimit(psutil.RLIMIT_DATA)
    flags = ["--size", size, "--frames", "1", "--device", "cpu", "--quiet"]
    assert main(["validate", str(bundle), "--checkpoint", str(TINY), *flags]) == 5
    (line,) = capsys.readouterr().err.splitlines()
    assert "lower --size or --frames" in line and psutil.Process().rlimit(psutil.RLIMIT_DATA) == limit
