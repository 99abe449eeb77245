"""`as_seedvr`, called as SeedVR's two runners call their VAE. The golden files are the reference."""

import pytest
import torch
from safetensors.torch import load_file
from support import DATA, error, quick_vae

import halovae
from halovae.errors import InputError

GOLDEN = {name: tensor.float() for name, tensor in load_file(DATA / "seedvr2_tiny_io.safetensors").items()}
MEAN, LOG_VARIANCE = GOLDEN["moments"].chunk(2, dim=1)
TILING = {"tiled": True, "tile_size": (16, 16), "tile_overlap": (8, 8)}


@pytest.fixture
def vae(bundle):
    vae = halovae.as_seedvr(quick_vae(bundle, tiles=2))
    vae.requires_grad_(False).eval().to(device="cpu")
    vae.set_causal_slicing(split_size=4, memory_device="same")
    vae.set_memory_limit(conv_max_mem=0.5, norm_max_mem=0.5)
    return vae


def test_bytedances_runner_gets_a_sample_from_the_global_generator(vae):
    torch.manual_seed(3)
    encoded = vae.encode(vae.preprocess(GOLDEN["video"]))
    torch.manual_seed(3)
    assert error(encoded.latent, MEAN + torch.exp(0.5 * LOG_VARIANCE) * torch.randn(MEAN.shape)) < 1e-4
    assert error(encoded.posterior.mode(), MEAN) < 1e-4
    assert error(vae.postprocess(vae.decode(GOLDEN["latent"]).sample), GOLDEN["decoded"]) < 1e-4


@pytest.mark.parametrize("tiled", [False, True])
def test_numzs_runner_gets_the_mean_and_no_blending(vae, tiled):
    tiling = TILING | {"tiled": tiled}
    assert next(vae.parameters()).device.type == "cpu"
    with torch.autocast("cpu", torch.bfloat16):
        assert error(vae.encode(GOLDEN["video"], **tiling).latent, MEAN) < 1e-4
        assert error(vae.decode(GOLDEN["latent"], **tiling).sample, GOLDEN["decoded"]) < 1e-4
        assert vae.decode(GOLDEN["latent"].bfloat16(), **tiling).sample.dtype == torch.bfloat16


@pytest.mark.parametrize("frame", [0, slice(0, 1)], ids=["without a time axis", "with one"])
def test_a_single_frame_loses_its_time_axis(vae, frame):
    encoded = vae.encode(GOLDEN["video"][:, :, frame], **TILING)
    assert error(encoded.latent, MEAN[:, :, 0]) < 1e-4 and error(encoded.posterior.mode(), MEAN[:, :, :1]) < 1e-4
    assert error(vae.decode(GOLDEN["latent"][:, :, frame]).sample, GOLDEN["decoded"][:, :, 0]) < 1e-4


def test_what_is_refused(vae, family_bundle):
    with pytest.raises(InputError, match=r"4n \+ 1 frames, found 4"):
        vae.preprocess(GOLDEN["video"][:, :, :4])
    with pytest.raises(InputError, match="need the VAE of SeedVR2"):
        halovae.as_seedvr(quick_vae(family_bundle("wan2.1")))
    with pytest.raises(InputError, match="`vae` must be"):
        halovae.as_seedvr("a bundle")
