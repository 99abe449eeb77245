"""Validation must fail for each fault that it exists to catch, and say where."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import families
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import TINY, noise, slow

import halovae
from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.errors import CheckpointError, InputError
from halovae.models import load_model
from halovae.runtime.backends.onnxruntime import OnnxRuntime
from halovae.runtime.backends.triton import stage as stage_module
from halovae.runtime.execution import binding, memory
from halovae.runtime.planning import exchanges, instructions
from halovae.tools.validation.diagnose import diagnose

SMALL = {"checkpoint": TINY, "size": (32, 16), "tiles": 2, "device": "cpu"}


@pytest.fixture
def decoder(exported):
    return exported(parts=("decoder",))


def missed(bundle, **options):
    report = halovae.validate(bundle, **SMALL, **options)
    assert not report.passed
    return report.comparisons[0]


def spoil_backend(monkeypatch, title, spoil):
    load = OnnxRuntime.load

    def faulty(self, key, stage, limits):
        function = load(self, key, stage, limits)

        def run(inputs, outputs, scratch, sizes):
            function(inputs, outputs, scratch, sizes)
            if stage.title == title:
                spoil(max(outputs, key=torch.numel))

        return run

    monkeypatch.setattr(OnnxRuntime, "load", faulty)


def test_a_good_bundle_passes(bundle, capsys):
    assert main(["validate", str(bundle), "--checkpoint", str(TINY), "--size", "32x16", "--tiles", "2", "--json"]) == 0
    for name, part in json.loads(capsys.readouterr().out)["parts"].items():
        metrics = part["metrics"]
        assert 0 < metrics["relative_error"] < 1e-5 and 0 < metrics["border_error"] < 1e-5
        assert metrics["worst_frame_psnr"] > 100 and metrics["largest_error"] < 1e-4
        assert metrics["borders"] == [16 if name == "decoder" else 2]


def test_a_wrong_halo_row(decoder, monkeypatch):
    def off_by_one(target, source):
        return instructions.Copy(target, source._replace(start=1) if source[1:] == (0, 1) else source)

    monkeypatch.setattr(exchanges, "Copy", off_by_one)
    miss = missed(decoder)
    assert miss.metrics.border_error > 1e-2
    assert (miss.diagnosis.stage, miss.diagnosis.chunk) == ("decoder.conv_in", 0)
    assert not miss.diagnosis.backend_at_fault


def test_a_stale_cache(decoder, monkeypatch):
    read, firsts = memory.Ring.read, {}

    def stale_read(ring, buffer, channels_last):
        return firsts.setdefault((ring, buffer.cache), read(ring, buffer, channels_last).clone())

    monkeypatch.setattr(memory.Ring, "read", stale_read)
    miss = missed(decoder)
    assert max(miss.metrics.by_frame[:5]) < 1e-5 < miss.metrics.by_frame[5]
    assert (miss.diagnosis.stage, miss.diagnosis.chunk) == ("decoder.conv_in", 2)


def test_norm_statistics_of_one_band(decoder, monkeypatch):
    def unmerged(self, merge):
        return lambda _: self.tensor(merge.target).copy_(self.tensor(merge.sources[0]))

    monkeypatch.setattr(binding.Binder, "_merge", unmerged)
    assert missed(decoder).diagnosis.stage == "decoder.mid_block.resnets.0.conv1"


@pytest.mark.parametrize(
    ("name", "part", "frames"),
    [("h3", "encoder", 22), ("h3", "decoder", 2), ("ltx2.3", "encoder", 9), ("ltx2.3", "decoder", 1)],
)
def test_a_stage_is_blamed_only_once_it_is_wrong(family_bundle, tmp_path, name, part, frames):
    """MiniMax H3 pads a clip to whole windows, and LTX calls one norm twice."""
    bundle, model = Bundle(family_bundle(name)), load_model(families.checkpoint(name, tmp_path / "vae"))
    scale = model.traits.input_scale(part)
    x = noise(1, model.traits.input_channels(part), frames, 2 * scale, 2 * scale)
    with halovae.load(bundle.path, device="cpu", backend="torch") as vae:
        assert diagnose(vae, bundle, model, part, x, tmp_path) is None
        last = "proj_out" if (name, part) == ("h3", "decoder") else "conv_out"
        model.get_parameter(f"{part}.{last}.weight").mul_(1.1)
        diagnosis = diagnose(vae, bundle, model, part, x, tmp_path)
    last_run = bundle.part(part).for_stills().programs[0].runs[-1]
    assert diagnosis.stage == bundle.part(part).stages[last_run.stage].title and not diagnosis.backend_at_fault


def test_a_nan_exits_non_zero(decoder, monkeypatch, capsys, tmp_path):
    spoil_backend(monkeypatch, "decoder.conv_out", lambda output: output.view(-1)[:1].fill_(torch.nan))
    assert (
        main(["validate", str(decoder), "--checkpoint", str(TINY), "--size", "16x16", "--report", str(tmp_path)]) == 1
    )
    printed = capsys.readouterr().out
    assert "NaN" in printed and "first divergence: decoder.conv_out" in printed


@pytest.mark.exhaustive
def test_a_faulty_backend_gets_a_command_that_runs(decoder, monkeypatch, tmp_path):
    spoil_backend(monkeypatch, "decoder.up_blocks.1.resnets.1.conv2", lambda output: output.mul_(1.01))
    diagnosis = missed(decoder, report=tmp_path / "a report").diagnosis
    assert diagnosis.backend_at_fault and diagnosis.stage == "decoder.up_blocks.1.resnets.1.conv2"
    variable, program, *arguments = shlex.split(diagnosis.reproduce)
    assert variable == "ORT_DISABLE_TELEMETRY=1"
    done = subprocess.run([Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "Loading input data" in done.stdout, done.stdout + done.stderr


@pytest.mark.usefixtures("interpreter")
def test_a_faulty_triton_kernel_is_named_with_its_stage(decoder, monkeypatch):
    right = stage_module.pointwise_conv
    monkeypatch.setattr(stage_module, "pointwise_conv", lambda y, *inputs: (right(y, *inputs), y.mul_(1.1)))
    diagnosis = missed(decoder, backend="triton", frames=1).diagnosis
    assert diagnosis.backend_at_fault and diagnosis.reproduce is None
    assert diagnosis.stage == "decoder.mid_block.attentions.0"


def validate_on_rank(group, bundle, checkpoint):
    options = {"group": group, "backend": "torch", "device": "cpu", "size": (32, 16), "frames": 1}
    report = halovae.validate(bundle, checkpoint=checkpoint if group.rank() == 0 else "unread", **options)
    return report and (report.passed, report.setup["ranks"], report.comparisons[0].bands)


def test_with_a_group_only_rank_0_reads_the_checkpoint_and_gets_the_report(bundle, ranks):
    assert ranks.run(2, validate_on_rank, bundle, TINY) == [(True, 2, 2), None]


def test_another_checkpoint(bundle, tmp_path):
    tensors = load_file(TINY)
    tensors["decoder.conv_out.bias"][0] += 0.01
    save_file(tensors, tmp_path / "other.safetensors", {"config": '{"groups": 4}'})
    with pytest.raises(CheckpointError, match="not the checkpoint"):
        halovae.validate(bundle, checkpoint=tmp_path / "other.safetensors")


def test_a_local_checkpoint_must_be_named(bundle):
    with pytest.raises(InputError, match="--checkpoint"):
        halovae.validate(bundle)


@pytest.mark.parametrize(
    ("dtype", "backend"), [("float16", "onnxruntime"), slow("float16", "torch"), slow("bfloat16", "torch")]
)
def test_half_types_meet_their_tolerances(exported, dtype, backend):
    report = halovae.validate(exported(dtype), backend=backend, **SMALL)
    assert report.passed, report
    assert all(c.metrics.relative_error > report.tolerance / 20 for c in report.comparisons)  # it is not slack
