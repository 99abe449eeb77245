"""HunyuanVideo 1.0 and CogVideoX, whose norms span time, against diffusers with its default windows and chunks."""

import re
import shutil
from itertools import product

import msgspec
import pytest
import torch
from families import UNSTATED, assert_same_output, expected, load_tensors, narrow, reference
from kernel_runners import compiled_on_the_cpu
from layer_bundles import layer_vae
from original_names import original_ldm
from servers import post, server_thread
from support import buffers_of_nan, cli, error, noise, quick_vae, run_on_rank, run_part, slow, slow_except, stream_part

import halovae
from benchmarks.serving import tensor_in
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import evaluate
from halovae.bundle.metrics import TOLERANCES
from halovae.bundle.parsing import parse_manifest
from halovae.errors import CheckpointError, InputError
from halovae.io.media import read_clip, write_clip
from halovae.models import load_model
from halovae.models.nn.layers import Chain
from halovae.models.nn.segment_layers import SegmentNorm
from halovae.tools.validation.diagnose import diagnose

NAMES = ["hunyuan1.0", "cogvideox"]
PARTS = ["encoder", "decoder"]
BOTH = list(product(NAMES, PARTS))
THREE_SEGMENTS = {"encoder": 31, "decoder": 9}  # at least, and with frames left over


def clip(part, frames, batch=1, rows=3, columns=2):
    return (
        noise(batch, 3, frames, 8 * rows, 8 * columns) if part == "encoder" else noise(batch, 4, frames, rows, columns)
    )


def every_length(part):
    """Each length of a first segment, and of a last one."""
    return range(1, 30 if part == "encoder" else 10)


@pytest.mark.parametrize(("name", "part"), slow_except(BOTH, *product(NAMES, ["decoder"])))
def test_the_eager_model_and_the_count_of_frames_at_every_length(name, part):
    model = load_model(reference(name))
    for frames in every_length(part):
        x = clip(part, frames, rows=2, columns=1)
        wanted = expected(name, part, x)
        assert error(model.run(part, x), wanted) < 1e-5
        assert model.traits.output_frames(part, frames) == wanted.shape[2]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "part", "tiles"), list(product(NAMES, PARTS, [1, 3])))
def test_onnxruntime_at_every_length(family_bundle, name, part, tiles):
    vae = quick_vae(family_bundle(name), backend="onnxruntime", tiles=tiles)
    for frames in every_length(part):
        x = clip(part, frames)
        assert error(run_part(vae, part, x), expected(name, part, x)) < 1e-4


@pytest.mark.parametrize(("name", "part"), slow_except(BOTH, ("cogvideox", "decoder")))
def test_a_batch_on_two_ranks_whole_and_as_a_stream(family_bundle, ranks, name, part):
    x = clip(part, THREE_SEGMENTS[part], batch=2)
    wanted = expected(name, part, x)
    for lengths in (None, [2, 0, x.shape[2] - 3, 1]):
        for result in ranks.run(2, run_on_rank, family_bundle(name), part, x, lengths):
            assert error(result, wanted) < 1e-4


def lead_or_follow(group, bundle, part, x):
    with quick_vae(bundle, group) as vae:
        return vae.follow() if vae.rank > 0 else (run_part(vae, part, x), stream_part(vae, part, x, 3))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "part"), BOTH)
def test_a_rank_that_follows(family_bundle, ranks, name, part):
    x = clip(part, THREE_SEGMENTS[part])
    results, _ = ranks.run(2, lead_or_follow, family_bundle(name), part, x)
    assert max(error(result, expected(name, part, x)) for result in results) < 1e-4


def run_compiled(group, bundle, part, clips, tiles):
    options = {"backend": "triton", "device": "cpu", "group": group, "tiles": tiles}
    with compiled_on_the_cpu(), buffers_of_nan(), halovae.load(bundle, **options) as vae:
        return [run_part(vae, part, x) for x in clips]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "part"), BOTH)
@pytest.mark.parametrize(("count", "tiles"), [(1, 3), (2, 1)])
def test_the_compiled_kernels(family_bundle, ranks, name, part, count, tiles):
    two_segments = 17 if part == "encoder" else 5
    lengths = [two_segments] if count == 1 else [1, 2, two_segments]
    clips = [clip(part, frames, columns=1) for frames in lengths]
    for results in ranks.run(count, run_compiled, family_bundle(name), part, clips, tiles):
        for x, result in zip(clips, results, strict=True):
            assert error(result, expected(name, part, x)) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "part"), BOTH)
@pytest.mark.parametrize(
    ("options", "tiles"), [({"whole": True}, 1), ({"axis": "width"}, 2), ({"rewrites": ()}, 3)], ids=str
)
def test_other_exports(family_bundle, name, part, options, tiles):
    vae = quick_vae(family_bundle(name, parts=(part,), **options), backend="torch", tiles=tiles)
    for frames in (1, 4, THREE_SEGMENTS[part]):
        x = clip(part, frames)
        assert error(run_part(vae, part, x), expected(name, part, x)) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_cuda_graphs_replay_each_length_of_a_segment(family_bundle, gpu, name):
    with buffers_of_nan(), halovae.load(family_bundle(name), backend="torch", cuda_graphs=True) as vae:
        for frames in (9, 4, 9):
            z = noise(1, 4, frames, 3, 2, seed=vae.counters.frames_decoded)
            wanted = expected(name, "decoder", z)
            assert error(vae.decode(z), wanted) < 1e-4 and error(stream_part(vae, "decoder", z, 2), wanted) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_a_small_budget(family_bundle, name):
    z, roomy = clip("decoder", 7, rows=12, columns=8), quick_vae(family_bundle(name), backend="torch")
    budget = roomy.estimate("decoder", (96, 64), frames=25) // 2
    vae = quick_vae(family_bundle(name), backend="torch", memory=budget)
    assert error(vae.decode(z), expected(name, "decoder", z)) < 1e-4
    assert vae.last_plan.tiles > 1 and vae.last_plan.device_bytes <= budget


@pytest.mark.exhaustive
def test_the_server_tells_a_stream_its_length(family_bundle):
    z = clip("decoder", 4)
    with server_thread(quick_vae(family_bundle("cogvideox"), backend="torch")) as url:
        frames = tensor_in(post(url, z, output_type="pt", partial_postprocess=True, do_scaling=False))
    wanted = (expected("cogvideox", "decoder", z) * 127.5 + 127.5).clamp(0, 255).movedim(1, -1)
    assert (frames.view_as(wanted) - wanted).abs().max() < 0.51


def test_frames_of_bytes_are_made_after_the_fade(family_bundle):
    vae, z = quick_vae(family_bundle("hunyuan1.0"), backend="torch"), clip("decoder", 6)
    wanted = (expected("hunyuan1.0", "decoder", z) * 127.5 + 127.5).clamp(0, 255).movedim(1, -1)
    assert (vae.decode(z, output="uint8") - wanted).abs().max() < 0.51


@pytest.mark.parametrize(
    ("name", "part", "made"),
    [
        ("hunyuan1.0", "decoder", [0, 0, 0, 0, 13, 0, 0, 12, 0, 8]),
        ("cogvideox", "decoder", [0, 0, 9, 0, 8, 0, 8, 0, 8, 0]),
        slow("hunyuan1.0", "encoder", [0, 0, 0, 0, 4, 0, 0, 3, 1]),
        slow("cogvideox", "encoder", [0, 0, 0, 4, 0, 2, 0, 2, 0]),
    ],
)
def test_pushes_give_each_segment_once_it_is_whole_and_can_be_forked(family_bundle, name, part, made):
    x, vae = clip(part, THREE_SEGMENTS[part]), quick_vae(family_bundle(name))
    pieces, results = x.split(4 if part == "encoder" else 1, dim=2), []
    stream = vae.open_stream(part, length=x.shape[2] if name == "cogvideox" else None)
    for piece in pieces:
        with stream as source:
            stream = source.fork()
        results.append(stream.push(piece))
    results = [result if part == "decoder" else result.moments for result in (*results, stream.finish())]
    assert [result.shape[2] for result in results] == made
    assert error(torch.cat(results, dim=2), expected(name, part, x)) < 1e-4


def test_a_stream_that_needs_its_length_refuses_to_guess_it_or_to_miss_it(family_bundle):
    vae, z = quick_vae(family_bundle("cogvideox")), clip("decoder", 5)
    for start in (lambda: vae.open_stream("decoder"), lambda: vae.decode_stream([z]), lambda: vae.encode_stream([])):
        with pytest.raises(InputError, match=r"depends on the clip's length.*`length`"):
            start()
    with pytest.raises(InputError, match="`length` of 7 frames, and ended after 5"):
        list(vae.decode_stream([z], length=7))
    with vae.open_stream("decoder", length=3) as stream:
        with pytest.raises(InputError, match="`length` of 3 frames, and was given 5"):
            stream.push(z)
        assert error(stream.push(z[:, :, :3]), expected("cogvideox", "decoder", z[:, :, :3])) < 1e-4


@pytest.mark.parametrize(
    ("name", "frames", "padded"),
    [("hunyuan1.0", 7, 9), ("cogvideox", 3, 9), slow("hunyuan1.0", 14, 17), slow("cogvideox", 10, 17)],
)
def test_a_padded_stream_has_latents_for_all_its_frames(family_bundle, name, frames, padded):
    x, vae = clip("encoder", frames), quick_vae(family_bundle(name))
    moments = torch.cat([each.moments for each in vae.encode_stream(x.split(2, dim=2), pad=True)], dim=2)
    assert error(moments, expected(name, "encoder", x[:, :, torch.arange(padded).clamp(max=frames - 1)])) < 1e-4


@pytest.mark.parametrize("name", slow_except(NAMES, "cogvideox"))
def test_the_commands(family_bundle, tmp_path, name):
    bundle, frames = family_bundle(name), (noise(11, 16, 24, 3).sigmoid() * 255).byte()
    write_clip(tmp_path / "in", (frames / 255).numpy(), None)
    assert cli("encode", bundle, tmp_path / "in", "-o", tmp_path / "z.safetensors", "--device", "cpu") == 0
    assert cli("decode", bundle, tmp_path / "z.safetensors", "-o", tmp_path / "out", "--device", "cpu") == 0
    padded = torch.arange(13 if name == "hunyuan1.0" else 17).clamp(max=10)
    moments = expected(name, "encoder", (frames[padded] / 127.5 - 1).movedim(-1, 0)[None])
    wanted = (expected(name, "decoder", moments[:, :4])[0, :, :11] * 127.5 + 127.5).clamp(0, 255).movedim(0, -1)
    _, decoded = read_clip(tmp_path / "out")
    assert (torch.stack(list(map(torch.tensor, decoded))) * 255 - wanted).abs().max() < 0.6
    assert cli("inspect", bundle, "--size", "64x64") == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", NAMES)
def test_validate(family_bundle, name, dtype):
    options = {"size": (32, 24), "device": "cpu", "backend": "torch", "tiles": 2}
    report = halovae.validate(family_bundle(name, dtype), checkpoint=reference(name), **options)
    assert report.passed, report


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "part"), BOTH)
def test_a_diagnosis_names_the_stage_that_is_wrong_and_no_other(family_bundle, tmp_path, name, part):
    bundle, model = Bundle(family_bundle(name)), load_model(reference(name)).float_copy()
    vae, x = quick_vae(bundle.path, backend="torch", tiles=2), clip(part, THREE_SEGMENTS[part])
    assert diagnose(vae, bundle, model, part, x, tmp_path) is None
    layer = next(key for key, _ in model.named_modules() if re.fullmatch(rf"{part}.*_blocks.2.resnets.0.conv1", key))
    model.get_submodule(layer).weight.mul_(1.5)
    assert layer in diagnose(vae, bundle, model, part, x, tmp_path).stage


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_scales_keep_large_activations_within_float16(tmp_path, name):
    model, z = load_model(reference(name)).float_copy(), clip("decoder", 5)
    next(layer for key, layer in model.decoder.named_modules() if key.endswith("conv_in")).weight.mul_(2e5)
    assert not model.float_copy().half().decode(z.half()).isfinite().all()
    with halovae.load(halovae.export(model, tmp_path, parts=["decoder"]), backend="torch", device="cpu") as vae:
        assert vae.dtype == torch.float16 and error(vae.decode(z), model.decode(z)) < TOLERANCES["float16"]


def test_the_names_in_comfyuis_files_and_one_part_alone(tmp_path):
    files = {"hunyuan1.0": original_ldm(reference("hunyuan1.0")), "cogvideox": reference("cogvideox").state_dict()}
    for name, tensors in files.items():
        for left_out in ("nothing", ("encoder", "quant"), ("decoder", "post_quant")):
            kept = {key: tensor for key, tensor in tensors.items() if not key.startswith(left_out)}
            model = load_tensors(tmp_path, kept, UNSTATED[name])
            assert len(model.parts) == (2 if left_out == "nothing" else 1)
            assert_same_output(name, model)
    assert model.traits.space is None  # CogVideoX's releases differ in their scale, and their shapes do not


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("hunyuan1.0", "use_framewise_decoding", False),
        ("hunyuan1.0", "tile_sample_min_num_frames", 64),
        ("cogvideox", "num_latent_frames_batch_size", 4),
    ],
)
def test_a_module_that_divides_time_in_another_way_is_refused(tmp_path, name, setting, value):
    module = narrow(name)
    setattr(module, setting, value)
    with pytest.raises(CheckpointError, match="does something that its weights and config do not describe"):
        halovae.export(module, tmp_path, dtype="float32")


def work_of(bundle, part):
    """Returns the multiplications in a steady segment's convolutions, and those with no rewrites."""
    exported, sizes = Bundle(bundle).part(part), {"h": 64, "w": 64, "full": 64, "n": 1}
    stages = [exported.stages[run.stage] for run in exported.programs[-1].runs]
    return sum(evaluate(stage.conv_multiplications, sizes) for stage in stages), evaluate(
        exported.plain_multiplications, sizes
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("name", "part"), BOTH)
def test_the_rewrites_save_four_tenths_of_the_work(family_bundle, name, part, dtype):
    work, plain = work_of(family_bundle(name, dtype), part)
    assert work < 0.6 * plain


@pytest.mark.exhaustive
@pytest.mark.parametrize("rewrite", ["first-frame", "nearest-fold", "attention-fold", "narrow-output", "winograd-2"])
def test_each_rewrite_changes_the_graphs_and_not_the_result(family_bundle, rewrite):
    alone, plain = (family_bundle("hunyuan1.0", parts=("decoder",), rewrites=names) for names in ((rewrite,), ()))
    assert Bundle(alone).part("decoder").stages.keys() != Bundle(plain).part("decoder").stages.keys()
    z = clip("decoder", 6)
    assert error(quick_vae(alone, backend="torch", tiles=2).decode(z), expected("hunyuan1.0", "decoder", z)) < 1e-4


def test_a_norm_over_time_needs_segments(tmp_path):
    with pytest.raises(CheckpointError, match="traits must state `segments`"):
        layer_vae(tmp_path, lambda: Chain(SegmentNorm(2, 4)), channels=(4, 4), time_stride=1)


def test_what_cannot_follow_the_segments_is_refused(tmp_path, family_bundle):
    with pytest.raises(InputError, match="standalone files do not have"):
        halovae.export(reference("cogvideox"), tmp_path / "onnx", standalone=True)
    content = msgspec.json.decode(msgspec.json.encode(Bundle(family_bundle("cogvideox")).manifest))
    content["parts"]["encoder"]["rare_openings"].pop()
    with pytest.raises(ValueError, match="one program for each length"):
        parse_manifest(content)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_engines_take_the_usual_lengths_and_refuse_the_others(family_bundle, fake_tensorrt, tmp_path, name):
    bundle = shutil.copytree(family_bundle(name, whole=True, parts=("encoder",)), tmp_path / "bundle")
    halovae.build(bundle, backend="tensorrt-rtx", max_size=(24, 16), memory="1GiB")
    with halovae.load(bundle, backend="tensorrt-rtx", device="cpu") as vae:
        for frames in (1, 5, 21):
            x = clip("encoder", frames)
            assert error(vae.encode(x).moments, expected(name, "encoder", x)) < 1e-4
        with pytest.raises(InputError, match=r"only clips of 1 \+ 4n frames"):
            vae.encode(clip("encoder", 7))
