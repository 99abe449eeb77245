"""TAEHV's other forms and FlashVSR's decoder, against the results of their authors' code."""

import shutil

import pytest
import torch
from einops import rearrange
from kernel_runners import compiled_on_the_cpu
from safetensors.torch import save_file
from support import buffers_of_nan, error, quick_vae, run_on_rank, run_part, slow, slow_except
from tiny_autoencoders import FORMS, drawn_latents, drawn_video, result_of_form, taehv_tensors, thinned

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.errors import InputError
from halovae.models import load_model

CASES = [*((name, "decoder") for name in FORMS), ("taeh3", "encoder")]


def input_of(name, part):
    if part == "encoder":
        return drawn_video(39, 48, 32)
    latents = drawn_latents(name)
    if name != "flashvsr":
        return latents
    video = drawn_video(13, 24, 16)  # joined to the latents as docs/models.md says
    video = torch.cat([video[:, :, :1]] * 3 + [video], dim=2)
    blocks = rearrange(video, "b c (t dt) (h dy) (w dx) -> b (c dt dy dx) t h w", dt=4, dy=8, dx=8)
    return torch.cat([blocks, latents], dim=1)


def error_of(name, part, result):
    if part == "encoder":
        return error(result, result_of_form(f"{name}.encoded"))
    return error(thinned(result), result_of_form(f"{name}.decoded"))


def saved(name, folder):
    save_file(taehv_tensors(name), folder / f"{name}.safetensors")
    return folder / f"{name}.safetensors"


@pytest.fixture
def bundle_of(family_bundle):
    return lambda name, part, dtype="float32": family_bundle(name, dtype, parts=(part,))


@pytest.mark.parametrize(("name", "part"), CASES)
def test_the_eager_model(tmp_path, name, part):
    model, x = load_model(saved(name, tmp_path)), input_of(name, part)
    assert not model.doubts
    assert error_of(name, part, model.run(part, x)) < 1e-5
    assert error_of(name, part, model.run_in_chunks(part, x)) < 1e-5


@pytest.mark.parametrize(("name", "part"), CASES)
@pytest.mark.parametrize(("count", "tiles"), [(1, 3), slow(1, 1), slow(2, 1)])
def test_on_onnxruntime(bundle_of, ranks, name, part, count, tiles):
    options = {"backend": "onnxruntime", "tiles": tiles}
    for result in ranks.run(count, run_on_rank, bundle_of(name, part), part, input_of(name, part), **options):
        assert error_of(name, part, result) < 1e-4


def run_compiled(group, bundle, part, x, tiles):
    options = {"backend": "triton", "device": "cpu", "group": group, "tiles": tiles}
    with compiled_on_the_cpu(), buffers_of_nan(), halovae.load(bundle, **options) as vae:
        return run_part(vae, part, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "part"), CASES)
@pytest.mark.parametrize(("count", "tiles"), [(1, 1), (1, 3), (2, 1)])
def test_through_the_compiled_kernels(bundle_of, ranks, name, part, count, tiles):
    for result in ranks.run(count, run_compiled, bundle_of(name, part), part, input_of(name, part), tiles):
        assert error_of(name, part, result) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "part"), CASES)
def test_tensorrt_rtx_builds_every_stage(bundle_of, tmp_path, name, part):
    bundle = Bundle(shutil.copytree(bundle_of(name, part, "float16"), tmp_path / "bundle"))
    halovae.build(bundle.path, backend="tensorrt-rtx", max_size=(288, 320), gpus=2, max_chunk=1)
    (build,) = read_builds(bundle, "tensorrt-rtx")
    assert build.engines[part].keys() == build.limits[part].stages(bundle.part(part)).keys()
    assert all((bundle.path / engine.path).stat().st_size > 1000 for engine in build.engines[part].values())


@pytest.mark.parametrize("frames", [1, 4, 6, 12])
def test_the_encoder_makes_as_many_latent_frames_as_its_authors(family_bundle, frames):
    vae, x = quick_vae(family_bundle("taecvx", parts=("encoder",))), drawn_video(12, 24, 16)[:, :, :frames]
    wanted = result_of_form(f"taecvx.encoded_of_{frames}")
    assert error(vae.encode(x).mean, wanted) < 1e-4
    with vae.open_stream("encoder") as stream:
        assert error(torch.cat([stream.push(x).mean, stream.finish().mean], dim=2), wanted) < 1e-4


@pytest.mark.parametrize(("part", "lengths"), [("encoder", [3, 13, 2, 19, 2]), ("decoder", [1, 5, 4, 2])])
@pytest.mark.parametrize("dtype", slow_except(["float32", "float16"], "float32"))
def test_taeh3_streams_across_its_windows(bundle_of, part, lengths, dtype):
    """In float16 it has long chunks, which must keep to the windows too."""
    vae = quick_vae(bundle_of("taeh3", part, dtype), backend="torch", tiles=2)
    with vae.open_stream(part) as stream:
        results = [*map(stream.push, input_of("taeh3", part).split(lengths, dim=2)), stream.finish()]
    result = torch.cat([each.mean if part == "encoder" else each for each in results], dim=2)
    assert error_of("taeh3", part, result) < (1e-4 if dtype == "float32" else 1e-2)


@pytest.mark.exhaustive
def test_taeh3s_encoder_starts_anew_under_cuda_graphs_and_in_a_fork(bundle_of, cuda):
    x = input_of("taeh3", "encoder")
    with halovae.load(bundle_of("taeh3", "encoder"), backend="torch", device="cuda", cuda_graphs=True) as vae:
        for _ in range(2):
            assert error_of("taeh3", "encoder", vae.encode(x.cuda()).mean) < 1e-4
        with vae.open_stream("encoder") as stream:
            start = stream.push(x[:, :, :17].cuda()).mean
            with stream.fork() as fork:
                latents = torch.cat([start, fork.push(x[:, :, 17:].cuda()).mean, fork.finish().mean], dim=2)
        assert error_of("taeh3", "encoder", latents) < 1e-4


@pytest.mark.parametrize(("frames", "latent_frames"), [(1, 1), (3, 2), (17, 7), (23, 12)])
def test_taeh3_pads_a_clip_as_h3_does(bundle_of, tmp_path, frames, latent_frames):
    x = torch.cat([drawn_video(frames, 16, 32), -drawn_video(frames, 16, 32)])
    latents = quick_vae(bundle_of("taeh3", "encoder")).encode(x).mean
    assert latents.shape[2] == latent_frames
    assert error(latents, load_model(saved("taeh3", tmp_path)).encode(x)) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMS)
def test_validate(family_bundle, tmp_path, name):
    bundle = family_bundle(name, parts=("decoder",) if name != "taeh3" else ("encoder", "decoder"))
    report = halovae.validate(bundle, checkpoint=saved(name, tmp_path), size=(96, 64), backend="torch", device="cpu")
    assert report.passed, report


@pytest.mark.parametrize(("length", "key"), [(3, "taecvx.decoded_of_3"), (4, "taecvx.decoded")])
def test_taecvx_keeps_its_first_frames_only_in_a_clip_of_an_even_length(bundle_of, length, key):
    vae, z = quick_vae(bundle_of("taecvx", "decoder")), drawn_latents("taecvx")[:, :, :length]
    with vae.open_stream("decoder", length=length) as stream:
        pushed = torch.cat([*map(stream.push, z.split(1, dim=2)), stream.finish()], dim=2)
    for pixels in (vae.decode(z), pushed):
        assert error(thinned(pixels), result_of_form(key)) < 1e-4
    with pytest.raises(InputError, match="`length`"):
        vae.open_stream("decoder")


@pytest.mark.parametrize("name", ["taeh3", "taecvx"])
def test_the_forms_that_cut_frames_have_no_standalone_files(tmp_path, name):
    with pytest.raises(InputError, match="cuts frames"):
        halovae.export(saved(name, tmp_path), tmp_path / "out", dtype="float32", parts=["decoder"], standalone=True)
    assert not (tmp_path / "out").exists()
