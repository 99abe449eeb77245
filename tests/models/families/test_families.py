"""Every family through a float32 bundle, against diffusers' own classes."""

import copy
import math
from itertools import product

import pytest
import torch
from families import CONFIGS, expected, reference, sample
from support import error, noise, quick_vae, run_on_rank, run_part, slow, stream_part

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.bundle.traits import Tiling
from halovae.errors import InputError
from halovae.models import load_model
from halovae.runtime.planning.division import balance, patch_grid

BANDED = [name for name in CONFIGS if name != "h3"]
SECOND_FORMS = ("qwen-image", "ltx2.0", "flux1")  # they have the layers of Wan 2.1, LTX-Video and SDXL
SLOW_EAGER_CASES = [("h3", "encoder"), *product(SECOND_FORMS, ["encoder", "decoder"])]


@pytest.mark.parametrize(
    ("latents", "rows", "columns", "count", "tiles"),
    [(3, 5, 2, 2, 2), slow(1, 4, 3, 1, 1), slow(2, 3, 5, 1, 3), slow(5, 7, 2, 2, 3), slow(3, 5, 3, 3, 1)],
)
@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", [slow(name) if name in SECOND_FORMS else name for name in BANDED])
def test_bands(family_bundle, ranks, name, part, latents, rows, columns, count, tiles):
    x = sample(name, part, latents, rows, columns, batch=1 + (count == 3))
    wanted = expected(name, part, x)
    for result in ranks.run(count, run_on_rank, family_bundle(name), part, x, tiles=tiles):
        assert error(result, wanted) < 1e-4


@pytest.mark.parametrize(
    ("name", "part"),
    [slow(*case) if case in SLOW_EAGER_CASES else case for case in product(CONFIGS, ["encoder", "decoder"])],
)
def test_the_eager_model_and_the_torch_backend(family_bundle, name, part):
    x = sample(name, part, *((12, 18, 17) if name == "h3" else (4, 3, 2)))
    wanted = expected(name, part, x)
    clip = x if x.ndim == 5 else x[:, :, None]
    assert error(load_model(reference(name)).run(part, clip).view_as(wanted), wanted) < 1e-5
    assert error(run_part(quick_vae(family_bundle(name), tiles=2, backend="torch"), part, x), wanted) < 1e-4


@pytest.mark.parametrize(
    ("name", "latents", "lengths"),
    [
        ("wan2.1", 5, ([3, 9, 5], [2, 3])),
        slow("wan2.2", 4, ([1, 7, 5], [3, 1])),
        ("h3", 12, ([1, 20, 18], [3, 6, 3])),
        ("ltx2.3", 3, ([3, 13, 1], [1, 2])),
        slow("hunyuan1.5", 4, ([2, 8, 3], [3, 1])),
    ],
)
def test_streams(family_bundle, name, latents, lengths):
    for part, cuts in zip(("encoder", "decoder"), lengths, strict=True):
        x = sample(name, part, latents, 3, 2, batch=2)
        assert (
            error(stream_part(quick_vae(family_bundle(name), tiles=2), part, x, cuts), expected(name, part, x)) < 1e-4
        )


@pytest.mark.exhaustive
def test_wans_interleave_and_upsample_need_no_transpose_or_cast(family_bundle):
    bundle = Bundle(family_bundle("wan2.1", "float16", parts=("decoder",)))
    nodes = [
        node for stage in bundle.part("decoder").stages.values() for node in read_inlined(bundle.graph(stage)).graph
    ]
    upsampling = {node.op_type for node in nodes if "upsampler.resample" in node.name}
    assert "DepthToSpace" in upsampling and not upsampling & {"Cast", "Resize", "Transpose"}
    # Outside attention, a transpose may only take the channels to the end or back, which moves nothing in this layout.
    transposes = [node for node in nodes if node.op_type == "Transpose" and "attentions" not in node.name]
    # The interleave also moves its two frames past the batch, which an engine takes to be one item.
    past_the_batch = [node for node in transposes if "time_conv/Rearrange_" in node.name]
    assert {tuple(node.attributes["perm"].value) for node in past_the_batch} == {(1, 0, 2), (0, 2, 1, 3)}
    transposes = [node for node in transposes if node not in past_the_batch]
    assert all("/Prologue_" in node.name or "/Epilogue_" in node.name for node in transposes)
    assert {tuple(node.attributes["perm"].value) for node in transposes} == {(0, 2, 3, 1), (0, 3, 1, 2)}


@pytest.mark.parametrize(
    ("part", "latents", "rows", "columns", "count", "tiles"),
    [
        ("decoder", 7, 17, 17, 1, 1),  # 2 x 2 tiles
        slow("decoder", 12, 18, 30, 1, 1),  # 2 x 3 tiles, 2 windows
        ("decoder", 9, 30, 5, 2, 3),
        ("decoder", 5, 17, 4, 3, 1),  # a rank has no job
        slow("encoder", 7, 18, 30, 2, 1),
        slow("encoder", 12, 17, 4, 3, 3),
        ("encoder", 1, 3, 18, 1, 1),
        ("encoder", 2, 2, 2, 2, 1),
    ],
)
def test_h3_tiles_and_windows(family_bundle, ranks, part, latents, rows, columns, count, tiles):
    x = sample("h3", part, latents, rows, columns)
    wanted = expected("h3", part, x)
    for result in ranks.run(count, run_on_rank, family_bundle("h3"), part, x, tiles=tiles):
        assert error(result, wanted) < 1e-4


@pytest.mark.parametrize(("latents", "frames"), [(1, 1), (2, 5)])
def test_h3_decodes_clips_too_short_for_diffusers(family_bundle, latents, frames):
    x = sample("h3", "decoder", latents, 3, 2)
    padded = torch.cat([x, x[:, :, -1:].expand(-1, -1, 7 - latents, -1, -1)], dim=2)
    assert error(quick_vae(family_bundle("h3")).decode(x), expected("h3", "decoder", padded)[:, :, :frames]) < 1e-4


@pytest.mark.parametrize("frames", [10, 17])
def test_h3_loses_no_frame_of_an_odd_length(family_bundle, frames):
    x = noise(1, 3, frames, 32, 32)
    padded = torch.cat([x, x[:, :, -1:].expand(-1, -1, 22 - frames, -1, -1)], dim=2)
    assert error(quick_vae(family_bundle("h3")).encode(x).moments, expected("h3", "encoder", padded)) < 1e-4


@pytest.mark.parametrize(("part", "latents"), [("encoder", 1), ("decoder", 7), slow("encoder", 7)])
def test_h3_batches_its_tiles_and_cuts_heavy_stages(tmp_path, monkeypatch, part, latents):
    monkeypatch.setattr("halovae.exporters.trace.tracer.STAGE_WEIGHT_BYTES", 20_000)
    with halovae.load(halovae.export(reference("h3"), tmp_path, dtype="float32", parts=[part]), device="cpu") as vae:
        x = sample("h3", part, latents, 17, 17)
        assert error(run_part(vae, part, x), expected("h3", part, x)) < 1e-4
        plan = vae._executor.last_plan
        assert plan.geometry.batch == 4 and len(plan.programs[-1].steps) > 1


def test_h3_tile_origins():
    origins = {n: [16 * tile.start for tile in Tiling(256, 64).tiles(n // 16, 16)] for n in (480, 768, 1344)}
    assert origins == {480: [0, 112, 224], 768: [0, 160, 336, 512], 1344: [0, 176, 352, 528, 704, 896, 1088]}


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize(("rows", "columns", "count"), [(13, 20, 1), (7, 19, 3), (8, 7, 2)])
def test_the_tile_strategy_is_diffusers_tiling(family_bundle, ranks, part, rows, columns, count):
    x, tiled = sample("sdxl", part, 1, rows, columns, batch=2), copy.deepcopy(reference("sdxl"))
    tiled.enable_tiling()
    wanted = tiled.decode(x).sample if part == "decoder" else tiled.encode(x).latent_dist.parameters
    for result in ranks.run(count, run_on_rank, family_bundle("sdxl"), part, x, strategy="tile"):
        assert error(result, wanted) < 1e-4


def test_the_patch_strategy_cuts_its_margins_off(family_bundle, ranks):
    x = sample("sdxl", "decoder", 1, 8, 12)
    rows = []
    for top, bottom, keep in ((0, 6, slice(0, 16)), (2, 8, slice(8, 24))):  # cores of 4 x 6, margins of 2
        left, right = (expected("sdxl", "decoder", x[..., top:bottom, a:b])[..., keep, :] for a, b in ((0, 8), (4, 12)))
        rows.append(torch.cat([left[..., :24], right[..., 8:]], dim=-1))
    for result in ranks.run(2, run_on_rank, family_bundle("sdxl"), "decoder", x, strategy="patch", tiles=2):
        assert error(result, torch.cat(rows, dim=-2)) < 1e-4


def test_tiles_are_balanced_by_area():
    assert balance([1, 5, 3, 3, 2], 2) == [[1, 4], [2, 3, 0]]
    busiest = [max(math.prod(tile.size) for tile in patch_grid(128, (128, 128), n).tiles) / 128**2 for n in (2, 4)]
    assert busiest == [0.75, 0.5625]


def test_validate_shows_how_far_a_strategy_is_from_exact(family_bundle):
    report = halovae.validate(family_bundle("sdxl"), checkpoint=reference("sdxl"), size=(64, 48), strategy="tile")
    assert not report.passed and "approximate" in str(report)
    assert all(1e-3 < c.metrics.relative_error < 1 for c in report.comparisons)


@pytest.mark.parametrize("name", [slow("wan2.2"), "flux2", "h3"])
def test_validate_in_float16(family_bundle, name):
    report = halovae.validate(
        family_bundle(name, "float16"), checkpoint=reference(name), size=(48, 32), tiles=2, backend="torch"
    )
    assert report.passed, report


def test_video_vaes_refuse_the_approximate_strategies(bundle):
    with pytest.raises(InputError, match="for image VAEs"):
        halovae.load(bundle, strategy="tile")


def test_latent_spaces_are_the_pipelines(family_bundle):
    def column(values, ndim):
        return torch.as_tensor(values).view(-1, *[1] * (ndim - 2))

    wan, bn = reference("wan2.1").config, reference("flux2").bn
    formulas = {
        "wan2.1": lambda z: (z - column(wan.latents_mean, 5)) / column(wan.latents_std, 5),
        "flux1": lambda z: (z - 0.1159) * 0.3611,
        "flux2": lambda z: (
            (torch.pixel_unshuffle(z, 2) - column(bn.running_mean, 4)) / column(bn.running_var + 1e-4, 4).sqrt()
        ),
    }
    for name, formula in formulas.items():
        vae, z = quick_vae(family_bundle(name)), sample(name, "decoder", 2, 4, 6)
        assert error(vae.to_diffusion(z), formula(z)) < 1e-6
        assert error(vae.from_diffusion(formula(z)), z) < 1e-6
