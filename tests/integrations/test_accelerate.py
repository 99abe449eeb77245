"""`halovae.accelerate`: real pipelines give the same output after it as before."""

import copy
import errno
import gc
import logging
import os
import sys
import weakref
from unittest import mock

import diffusers
import pytest
import torch
from families import narrow, reference
from pipelines import PIPELINES, generate, make_pipeline
from psutil import Process
from support import error, has_ended, noise, slow, slow_except, wait_until

import halovae
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import BackendError, CheckpointError, InputError, OutputError
from halovae.integrations.acceleration import cache
from halovae.integrations.diffusers.drop_in import DiffusersVAE
from halovae.runtime.backends.torch.backend import Torch

pytestmark = pytest.mark.usefixtures("shared_cache")

QUICK = {"device": "cpu", "backend": "torch"}  # this backend is the quickest to load
FLUX = "flux image to image"  # its VAE is the quickest to export


@pytest.fixture
def exports(monkeypatch):
    """The folders that are exported into."""
    folders, export = [], cache.export

    def counted_export(model, folder, **options):
        folders.append(folder)
        return export(model, folder, **options)

    monkeypatch.setattr(cache, "export", counted_export)
    return folders


@pytest.mark.parametrize("title", slow_except(PIPELINES, FLUX))
def test_pipelines(title):
    """test_diffusers.py runs them all with the same drop-in, on bundles that other tests share."""
    pipe, call = make_pipeline(title)
    wanted, config = generate(pipe, call), dict(pipe.vae.config)
    assert halovae.accelerate(pipe, tiles=2, **QUICK) is pipe
    decoded_by_the_check = pipe.vae.vae.counters.frames_decoded
    assert wanted.std() > 0.01 and error(generate(pipe, call), wanted) < 1e-3
    assert pipe.vae.vae.counters.frames_decoded > decoded_by_the_check > 0
    assert dict(pipe.vae.config) == config


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("title", ["sd image to image", slow("qwen-image image to image")])
def test_pipelines_in_half_precision(title, dtype):
    """The original rounds at every layer, and halovae here only at the end. So they agree to the type's tolerance."""
    pipe, call = make_pipeline(title, dtype=getattr(torch, dtype))
    wanted = generate(pipe, call)
    result = generate(halovae.accelerate(pipe, **QUICK), call)
    assert pipe.vae.dtype == result.dtype == getattr(torch, dtype) and pipe.vae.vae.dtype == torch.float32
    assert error(result, wanted) < TOLERANCES[dtype]


def accelerated_on_the_gpu(title, **options):
    """Returns the pipeline, its call, and its output before."""
    pipe, call = make_pipeline(title)
    original = pipe.to("cuda").vae
    call = {key: value.cuda() if isinstance(value, torch.Tensor) else value for key, value in call.items()}
    wanted = generate(pipe, call)
    vae = halovae.accelerate(pipe, **options).vae.vae
    assert vae.device.type == "cuda" and vae.dtype == getattr(torch, vae.info.traits.half)
    assert original.device.type == "cpu"
    return pipe, call, wanted


def test_a_pipeline_on_a_gpu(gpu):
    pipe, call, wanted = accelerated_on_the_gpu(FLUX, backend="torch")
    assert error(generate(pipe, call), wanted) < TOLERANCES[pipe.vae.vae.info.traits.half]


def test_the_original_stays_if_only_the_torch_backend_is_ready(cuda, exports, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    pipe = make_pipeline(FLUX)[0].to("cuda")
    original = pipe.vae
    assert halovae.accelerate(pipe).vae is original and original.device.type == "cuda" and exports == []
    assert "the original VAE stays" in caplog.text and "triton-windows" in caplog.text
    assert halovae.accelerate(pipe, backend="torch").vae.vae.backend == "torch"


def test_the_original_stays_if_the_kernels_fail_their_check(cuda, monkeypatch, caplog):
    monkeypatch.setattr("halovae.runtime.backends.triton.check.kernel_error", lambda *arguments: 1.0)
    pipe = make_pipeline(FLUX)[0].to("cuda")
    original = pipe.vae
    assert halovae.accelerate(pipe).vae is original and original.device.type == "cuda"
    assert "kernel is off by" in caplog.text and "the original VAE stays" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("title", PIPELINES)
def test_compiled_pipelines_on_a_gpu(title):
    pipe, call, wanted = accelerated_on_the_gpu(title)
    torch.compiler.reset()  # it compiles one function only so many times
    pipe.vae.decode = torch.compile(pipe.vae.decode, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):  # torch captures a CUDA graph in the second call
        assert error(generate(pipe, call), wanted) < TOLERANCES[pipe.vae.vae.info.traits.half]


def test_a_vae_on_another_device_than_the_pipeline_stays_loaded(gpu, caplog):
    pipe = halovae.accelerate(make_pipeline(FLUX)[0].to("cuda"), **QUICK)
    assert pipe.vae.decode(noise(1, 4, 2, 2).cuda()).sample.is_cuda and "still runs on" not in caplog.text
    assert pipe.vae.vae._executor.backend.weight_bytes() > 0


def test_the_dtype_on_a_cpu_is_logged(caplog):
    with caplog.at_level(logging.INFO, "halovae"):
        halovae.accelerate(make_pipeline(FLUX)[0], device="cpu")
    assert "AutoencoderKL in float32 runs on onnxruntime, cpu" in caplog.messages


def test_the_cache_is_keyed_by_weights_and_options(exports, tmp_path, monkeypatch):
    def exports_for(vae, **options):
        before = len(exports)
        halovae.accelerate(make_pipeline(FLUX, vae)[0], **QUICK, **options)
        return len(exports) - before

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert exports_for(narrow("flux1")) == 1 and exports[0].is_relative_to(tmp_path / "halovae")
    assert exports_for(narrow("flux1"), tiles=2) == 0
    assert exports_for(narrow("flux1"), dtype=torch.bfloat16) == 1
    assert exports_for(narrow("flux1", norm_num_groups=2)) == 1  # the same weights
    tuned = narrow("flux1")
    tuned.decoder.conv_out.bias[0] += 1e-3
    assert exports_for(tuned) == 1
    assert len(set(exports)) == 4

    os.truncate(next(exports[0].glob("stages/weights/*")), 10)
    assert exports_for(narrow("flux1")) == 1 and exports[-1] == exports[0]


def test_the_original_is_left_whole_and_goes_with_the_pipeline():
    pipe, _ = make_pipeline(FLUX)
    original, z = pipe.vae, noise(1, 4, 2, 2)
    pipe.vae = torch.compile(original)
    halovae.accelerate(pipe, **QUICK)
    assert isinstance(pipe.vae, diffusers.AutoencoderKL)
    assert torch.equal(original.decode(z).sample, reference("flux1").decode(z).sample)
    original = weakref.ref(original)
    del pipe
    gc.collect()
    assert original() is None


def test_the_inner_pipelines_of_a_combined_one_get_it_too():
    parts = make_pipeline(FLUX)[0].components
    del parts["image_encoder"], parts["feature_extractor"]
    pipe = halovae.accelerate(diffusers.VisualClozePipeline(**parts), **QUICK)
    assert isinstance(pipe.vae, DiffusersVAE) and pipe.generation_pipe.vae is pipe.upsampling_pipe.vae is pipe.vae


def test_a_patched_vae_is_refused_though_its_weights_are_in_the_cache():
    halovae.accelerate(make_pipeline(FLUX)[0], **QUICK)
    pipe, _ = make_pipeline(FLUX)
    pipe.vae.decoder.conv_in.padding_mode = "circular"
    with pytest.raises(CheckpointError, match="padding mode"):
        halovae.accelerate(pipe, **QUICK)
    assert not isinstance(pipe.vae, DiffusersVAE)


def test_a_backend_that_computes_wrongly_is_caught(monkeypatch):
    store = Torch.write_result
    monkeypatch.setattr(
        Torch, "write_result", lambda self, result, band, *rest: store(self, result, band * 1.001, *rest)
    )
    pipe, _ = make_pipeline(FLUX)
    with pytest.raises(CheckpointError, match=r"on torch, is off the original by 0\.001"):
        halovae.accelerate(pipe, **QUICK)
    assert not isinstance(pipe.vae, DiffusersVAE)


def test_a_second_call_changes_nothing():
    pipe = halovae.accelerate(make_pipeline(FLUX)[0], **QUICK)
    drop_in = pipe.vae
    assert halovae.accelerate(pipe, **QUICK).vae is drop_in
    with pytest.raises(InputError, match=r"halovae\.restore"):
        halovae.accelerate(pipe, tiles=2, **QUICK)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"gpu": 2}, InputError, "unknown option 'gpu'.*gpus"),
        ({"backend": "tensor"}, InputError, "unknown backend"),
        ({"dtype": torch.float64}, InputError, "unknown dtype"),
        ({"memory": "a lot"}, InputError, "a lot"),
        ({"gather": "none"}, InputError, "whole frames"),
        ({"max_size": (64, 64)}, InputError, "is for engines"),
        ({"backend": "tensorrt"}, BackendError, "cannot import tensorrt|needs a CUDA device"),
    ],
)
def test_bad_options_are_refused_before_any_export(exports, tmp_path, monkeypatch, options, kind, message):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(kind, match=message):
        halovae.accelerate(make_pipeline(FLUX)[0], device="cpu", **options)
    assert not exports


def test_what_it_cannot_accelerate():
    with pytest.raises(InputError, match="a diffusers pipeline that has a `vae`"):
        halovae.accelerate(make_pipeline(FLUX)[0].transformer)
    pipe, _ = make_pipeline(FLUX)
    pipe.vae = diffusers.AutoencoderKLTemporalDecoder()
    with pytest.raises(CheckpointError, match="AutoencoderKLTemporalDecoder"):
        halovae.accelerate(pipe)


def offload_sequentially(pipe, device):
    """As `enable_sequential_cpu_offload` does to each model. That method itself needs a GPU."""
    from accelerate import cpu_offload

    for model in (pipe.vae, pipe.transformer):
        cpu_offload(model, torch.device(device))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("offload", [diffusers.FluxImg2ImgPipeline.enable_model_cpu_offload, offload_sequentially])
def test_a_pipeline_that_is_already_offloaded_stays_so(offload, device):
    pipe, call = make_pipeline(FLUX)
    wanted = generate(pipe, call)
    offload(pipe, device=device)
    original, weights_device = pipe.vae, pipe.vae.device
    halovae.accelerate(pipe, backend="torch", dtype="float32", device=device)
    assert hasattr(pipe.vae, "_hf_hook") and pipe.vae.device == weights_device
    assert original.device.type in ("cpu", "meta")
    call = {key: value.to(device) if isinstance(value, torch.Tensor) else value for key, value in call.items()}
    assert error(generate(pipe, call), wanted) < 1e-3
    assert halovae.restore(pipe).vae is original and hasattr(original, "_hf_hook")
    assert error(generate(pipe, call), wanted) < 1e-3


def offloaded(kind, folder):
    vae, cpu = narrow("flux1"), torch.device("cpu")
    if kind == "a device map":
        vae.save_pretrained(folder / "vae")
        places = {"encoder": "cpu", "decoder": "disk"}
        return diffusers.AutoencoderKL.from_pretrained(
            folder / "vae", device_map=places, offload_folder=folder / "disk"
        )
    if kind == "layerwise casting":
        vae.enable_layerwise_casting(storage_dtype=torch.bfloat16, compute_dtype=torch.float32)
    elif kind == "blocks":
        vae.enable_group_offload(cpu, cpu, offload_type="block_level", num_blocks_per_group=1)
    else:
        vae.enable_group_offload(cpu, cpu, offload_type="leaf_level", offload_to_disk_path=str(folder))
    return vae


@pytest.mark.parametrize("kind", ["blocks", "leaves on disk", "a device map", "layerwise casting"])
def test_a_vae_with_other_hooks_is_accelerated_and_keeps_them(kind, tmp_path):
    original, z = offloaded(kind, tmp_path), noise(1, 4, 3, 2)
    with torch.no_grad():
        wanted = original.decode(z).sample
        drop_in = halovae.accelerate(original, **QUICK)
        assert error(drop_in.decode(z).sample, wanted) < 1e-4
        assert halovae.restore(drop_in) is original and torch.equal(original.decode(z).sample, wanted)


def test_restore_puts_the_original_back_as_the_drop_in_was_left():
    pipe, _ = make_pipeline(FLUX)
    original = pipe.vae
    assert halovae.restore(pipe).vae is original
    halovae.accelerate(pipe, **QUICK).vae.to(torch.bfloat16)
    assert halovae.restore(pipe) is pipe and pipe.vae is original and original.dtype == torch.bfloat16
    pipe.vae = halovae.as_diffusers(halovae.accelerate(narrow("flux1"), **QUICK).vae)
    with pytest.raises(InputError, match="no original to put back"):
        halovae.restore(pipe)


def test_a_cache_that_cannot_be_written_serves_what_it_has(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    halovae.accelerate(narrow("flux1"), **QUICK)
    monkeypatch.setattr(cache, "exclusive", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert isinstance(halovae.accelerate(narrow("flux1"), **QUICK), DiffusersVAE)
    with pytest.raises(OutputError, match="Read-only"):
        halovae.accelerate(narrow("flux1", norm_num_groups=2), **QUICK)


def test_the_cache_drops_the_bundles_that_nobody_has_used_for_longest(exports, tmp_path, monkeypatch):
    def accelerated(groups):
        return halovae.accelerate(narrow("flux1", norm_num_groups=groups), **QUICK)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    in_use = accelerated(1)
    for groups in (2, 4, 2):
        accelerated(groups)
    gc.collect()
    loaded, used_again, oldest = exports
    (oldest / "stages/notes.txt").write_text("mine")
    size = sum(path.stat().st_size for path in loaded.rglob("*") if path.is_file())
    monkeypatch.setenv("HALOVAE_CACHE_LIMIT", str(int(3.5 * size)))
    accelerated(8)
    assert [(folder / "manifest.json").exists() for folder in exports] == [True, True, False, True]
    assert [path.name for path in oldest.rglob("*") if path.is_file()] == ["notes.txt"]

    monkeypatch.setenv("HALOVAE_CACHE_LIMIT", "1MiB" if size > 2**20 else "1KiB")
    accelerated(8)
    assert not used_again.exists() and in_use.decode(noise(1, 4, 2, 2)).sample.isfinite().all()


@pytest.mark.exhaustive
def test_ranks_of_its_own_end_with_the_pipeline():
    pipe, call = make_pipeline(FLUX)
    wanted, earlier = generate(pipe, call), Process().children()
    halovae.accelerate(pipe, gpus=2, **QUICK)
    (rank,) = set(Process().children()) - set(earlier)
    assert error(generate(pipe, call), wanted) < 1e-3 and pipe.vae.vae.counters.exchanges > 0
    del pipe
    gc.collect()
    wait_until(lambda: has_ended(rank))


def accelerate_on_a_rank(group, cache_home):
    pipe, call = make_pipeline(FLUX)
    wanted = generate(pipe, call)
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=cache_home):
        halovae.accelerate(pipe, group=group, gather="rank0", **QUICK)
    if group.rank() != 0:
        return pipe.vae.follow()
    with pipe.vae.vae:
        return error(generate(copy.deepcopy(pipe), call), wanted)


def test_ranks_of_a_group_share_one_export(ranks, tmp_path):
    off, followed = ranks.run(2, accelerate_on_a_rank, str(tmp_path))
    assert off < 1e-3 and followed is None
    assert len(list(tmp_path.glob("halovae/bundles/*/manifest.json"))) == 1


def test_engines_are_built_once_and_again_for_a_larger_frame(fake_tensorrt):
    options = {"device": "cpu", "backend": "tensorrt-rtx"}
    pipe, call = make_pipeline(FLUX)
    wanted = generate(pipe, call)
    halovae.accelerate(pipe, **options)  # for the config's 32 x 32
    first_engines = len(fake_tensorrt.built)
    assert first_engines > 0 and pipe.vae.vae.backend == "tensorrt-rtx"

    assert error(generate(pipe, call), wanted) < 1e-3  # at 32 x 48
    all_engines = len(fake_tensorrt.built)
    assert all_engines > first_engines

    for more in ({}, {"max_size": (32, 48)}):
        again = halovae.accelerate(make_pipeline(FLUX)[0], **options, **more)
        assert error(generate(again, call), wanted) < 1e-3
    assert len(fake_tensorrt.built) == all_engines and not fake_tensorrt.errors
