"""What is Mochi's own: its files, its two decoders and its encoder's keys. test_families.py has the rest."""

import copy
import shutil

import numpy as np
import pytest
import torch
from families import assert_same_output, call, expected, load_tensors, narrow, reference, sample
from original_names import as_mochis_authors_run_it, original_mochi
from PIL import Image
from safetensors.torch import load_file, save_file
from support import buffers_of_nan, cli, error, plan_for, quick_vae, run_on_rank, run_part, slow, stream_part

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import CheckpointError, InputError, MemoryLimitError
from halovae.io.media import read_clip
from halovae.io.pixels import to_pixels
from halovae.models import load_model
from halovae.models.samples import sample_pixels
from halovae.models.source_module import SourceModule
from halovae.runtime.planning.instructions import Communicate

PARTS = ["encoder", "decoder"]


@pytest.fixture(scope="module")
def authors():
    """It has runs of several lengths, so that a layer under a wrong number shows."""
    return as_mochis_authors_run_it(narrow("mochi", layers_per_block=(2, 1, 2, 1, 2)))


def save_each_part(module, folder):
    """Saves the authors' two files, whose keys do not name their part."""
    tensors = original_mochi(module)
    for part in PARTS:
        own = {key.removeprefix(f"{part}."): tensor for key, tensor in tensors.items() if key.startswith(part)}
        save_file(own, folder / f"{part}.safetensors")
    return folder


def test_comfyuis_file(tmp_path, authors):
    model = load_tensors(tmp_path, {f"vae.{key}": tensor for key, tensor in original_mochi(authors).items()})
    assert model.assumed["drop_frames_at"] == "upsamplers"
    assert model.traits == load_model(reference("mochi")).traits  # so it has the released statistics
    assert_same_output(authors, model)


def test_the_authors_folder_and_each_of_its_files(tmp_path, authors):
    save_file({"blocks.0.attn.qkv_x.weight": torch.ones(2, 2)}, tmp_path / "dit.safetensors")
    save_each_part(authors, tmp_path)
    for source, parts in [(tmp_path, PARTS), *((tmp_path / f"{part}.safetensors", [part]) for part in PARTS)]:
        model = load_model(source)
        assert list(model.parts) == parts
        assert_same_output(authors, model)


def test_either_file_can_be_decoded_in_the_others_way(tmp_path):
    module, original = reference("mochi"), as_mochis_authors_run_it(narrow("mochi"))
    z = sample("mochi", "decoder", 2, 2, 2)
    assert error(call(original, "decoder", z), call(module, "decoder", z)) > 0.1
    assert_same_output(module, load_tensors(tmp_path, original_mochi(module), {"drop_frames_at": "output"}))
    assert_same_output(original, load_tensors(tmp_path, module.state_dict(), {"drop_frames_at": "upsamplers"}))


@pytest.mark.parametrize("part", PARTS)
def test_one_part_under_diffusers_names(tmp_path, part):
    model = load_tensors(tmp_path, getattr(reference("mochi"), part).state_dict())
    assert model.parts == (part,)
    assert_same_output("mochi", model)


@pytest.mark.parametrize("key", ["encoder.down_blocks.1.conv_in.conv.weight", "decoder.up_blocks.0.proj.bias"])
def test_a_resampler_of_another_shape_is_refused(tmp_path, key):
    tensors = reference("mochi").state_dict()
    with pytest.raises(CheckpointError, match=r"must be \[.*found"):
        load_tensors(tmp_path, tensors | {key: tensors[key][..., 1:]})


def test_other_strides_in_space_are_refused():
    with pytest.raises(CheckpointError, match="spatial_expansions"):
        load_model(narrow("mochi", spatial_expansions=(2, 1, 2)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("count", "tiles"), [(1, 1), (1, 3), (2, 1)])
def test_the_authors_decoder_in_bands(authors, bundle_cache, ranks, count, tiles):
    def export(folder):
        source = save_each_part(authors, folder.parent) / "decoder.safetensors"
        halovae.export(source, folder, dtype="float32", parts=["decoder"])

    z = sample("mochi", "decoder", 4, 3, 2)
    for result in ranks.run(
        count, run_on_rank, bundle_cache.get(("authors' mochi",), export), "decoder", z, tiles=tiles
    ):
        assert error(result, call(authors, "decoder", z)) < 1e-4


@pytest.mark.parametrize(("part", "lengths"), [("encoder", [2, 9, 8]), slow("decoder", [3, 1])])
def test_streams_of_two_clips(family_bundle, part, lengths):
    x = sample("mochi", part, 4, 3, 2, batch=2)
    result = stream_part(quick_vae(family_bundle("mochi"), tiles=2), part, x, lengths)
    assert error(result, expected("mochi", part, x)) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.ptx
@pytest.mark.parametrize("part", PARTS)
def test_the_compiled_kernels(family_bundle, triton_device, part):
    x = sample("mochi", part, 3, 3, 1)
    with buffers_of_nan(), halovae.load(family_bundle("mochi"), backend="triton", device=triton_device, tiles=3) as vae:
        assert error(run_part(vae, part, x), expected("mochi", part, x)) < 1e-4


def test_only_the_encoder_limits_a_clips_length(family_bundle):
    vae = quick_vae(family_bundle("mochi"))
    with pytest.raises(InputError, match="may have 187 frames"):
        vae.encode(torch.zeros(1, 3, 188, 8, 8))
    z = sample("mochi", "decoder", 33, 1, 2)
    assert error(vae.decode(z), expected("mochi", "decoder", z)) < 1e-4


def test_ranks_divide_the_keys_and_send_none(family_bundle):
    manifest = Bundle(family_bundle("mochi")).manifest
    alone, of_two = (plan_for(manifest, "encoder", (64, 64), ranks=count) for count in (1, 2))
    # Keys and values in float32. Each of the four attentions has its frames, its pixels and its width.
    assert alone.store_bytes == 2 * 4 * (187 * 32 * 32 * 64 + 94 * 16 * 16 * 32 + 2 * 32 * 8 * 8 * 32)
    assert of_two.store_bytes == alone.store_bytes // 2
    # One round for each of two norms in five resnets, for the norm of each attention, and for the last norm.
    assert sum(isinstance(step, Communicate) for step in of_two.schedules[-1]) == 2 * 5 + 4 + 1


def test_a_short_file_is_encoded_where_a_stream_has_no_room_for_the_longest(family_bundle, tmp_path):
    bundle, frames = family_bundle("mochi"), np.random.default_rng(0).random((19, 32, 48, 3), dtype=np.float32)
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray((frame * 255).astype(np.uint8)).save(tmp_path / f"frames/{index}.png")
    pixels = to_pixels(quick_vae(bundle).info, list(read_clip(tmp_path / "frames")[1]), 1)
    vae = quick_vae(bundle, memory=quick_vae(bundle).estimate("encoder", (32, 48), frames=19))
    with pytest.raises(MemoryLimitError, match="lower max_latent_frames"):
        stream_part(vae, "encoder", pixels, 7)
    halovae.encode_file(vae, tmp_path / "frames", tmp_path / "z.safetensors")
    assert error(load_file(tmp_path / "z.safetensors")["latents"], expected("mochi", "encoder", pixels)[:, :12]) < 1e-4


def test_only_the_decoder_has_a_whole_form(tmp_path):
    with pytest.raises(CheckpointError, match=r"attention_0.*without --whole"):
        halovae.export(reference("mochi"), tmp_path / "both", dtype="float32", whole=True)
    bundle = halovae.export(reference("mochi"), tmp_path / "decoder", dtype="float32", whole=True, parts=["decoder"])
    z = sample("mochi", "decoder", 2, 3, 2)
    assert error(quick_vae(bundle, backend="torch").decode(z), expected("mochi", "decoder", z)) < 1e-4


def test_diffusers_encoder_is_an_exact_reference_on_flat_pictures():
    """Its group norms get their channels last, in which torch loses precision in float32."""
    module = reference("mochi")
    traits = load_model(module).traits
    x = sample_pixels(traits, 5, (6, 4))
    result = SourceModule(module, traits).run("encoder", x)
    assert error(result, call(copy.deepcopy(module).double(), "encoder", x.double())) < 5e-6


def test_the_drop_in_refuses_to_keep_the_first_frames(family_bundle):
    drop_in = halovae.as_diffusers(quick_vae(family_bundle("mochi")))
    drop_in.drop_last_temporal_frames = True
    with pytest.raises(InputError, match="use the original VAE"):
        drop_in.drop_last_temporal_frames = False


@pytest.mark.exhaustive
def test_export_sees_that_the_sines_amplify_the_rounding_of_pixels(tmp_path):
    bundle = halovae.export(reference("mochi"), tmp_path)
    assert Bundle(bundle).manifest.dtypes == {"encoder": "float32", "decoder": "float16"}
    report = halovae.validate(bundle, checkpoint=reference("mochi"), size=(24, 16), frames=43, backend="torch")
    assert report.passed, report


@pytest.mark.exhaustive
@pytest.mark.ptx
def test_long_chunks_in_float16_on_pixels_that_it_holds(family_bundle, triton_device):
    x = sample("mochi", "encoder", 8, 4, 3).tanh().half()  # norms of fewer pixels amplify rounding
    with (
        buffers_of_nan(),
        halovae.load(family_bundle("mochi", "float16"), backend="triton", device=triton_device) as vae,
    ):
        assert error(vae.encode(x).moments, expected("mochi", "encoder", x.float())) < TOLERANCES["float16"]
        assert vae._executor.last_plan.request.chunk_length == 4


@pytest.mark.exhaustive
def test_the_commands(tmp_path, authors):
    bundle, on_the_cpu = tmp_path / "bundle", ["--device=cpu", "--backend=torch"]
    (source := tmp_path / "weights").mkdir()
    assert cli("export", save_each_part(authors, source), "-o", bundle, "--dtype=float32") == 0
    assert cli("validate", bundle, "--checkpoint", source, "--size=24x16", *on_the_cpu) == 0
    assert cli("inspect", bundle) == 0

    z = sample("mochi", "decoder", 3, 3, 2)
    save_file({"latents": z}, tmp_path / "z.safetensors")
    frames = f"{tmp_path}/frames/"
    assert cli("decode", bundle, tmp_path / "z.safetensors", "-o", frames, "--latent-space=vae", *on_the_cpu) == 0
    written = list(read_clip(tmp_path / "frames")[1])
    colours = (call(authors, "decoder", z)[0].clamp(-1, 1) + 1) / 2
    assert (torch.from_numpy(np.stack(written)).permute(3, 0, 1, 2) - colours).abs().max() < 1 / 255

    assert cli("encode", bundle, frames, "-o", tmp_path / "again.safetensors", *on_the_cpu) == 0
    mean = call(authors, "encoder", to_pixels(quick_vae(bundle).info, written, 1))[:, :12]
    assert error(load_file(tmp_path / "again.safetensors")["latents"], mean) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize(("part", "dtype"), [("encoder", "float32"), ("encoder", "float16"), ("decoder", "float16")])
def test_every_stage_builds(family_bundle, tmp_path, part, dtype):
    bundle = Bundle(shutil.copytree(family_bundle("mochi", dtype, parts=(part,)), tmp_path / "bundle"))
    halovae.build(bundle.path, backend="tensorrt-rtx", max_size=(64, 96), gpus=2)
    (build,) = read_builds(bundle, "tensorrt-rtx")
    assert build.engines[part].keys() == build.limits[part].stages(bundle.part(part)).keys()
    assert all((bundle.path / engine.path).stat().st_size > 1000 for engine in build.engines[part].values())
