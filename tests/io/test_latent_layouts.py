"""Latents whose axes are in another order than halovae's, or fewer."""

import numpy as np
import pytest
import torch
from support import noise, quick_vae

from halovae.errors import InputError
from halovae.io.latents import read_latents

CLIP = noise(1, 4, 3, 5, 7)
STILLS = noise(2, 4, 1, 5, 7)


@pytest.fixture
def read(family_bundle, tmp_path):
    """Saves a tensor, and returns what a VAE of 4 latent channels would be given, as (B, C, T, H, W)."""

    def save_and_read(name, tensor, layout=None):
        np.save(tmp_path / "z.npy", tensor.numpy())
        file = read_latents(tmp_path / "z.npy", quick_vae(family_bundle(name)).info, layout)
        batch, _, frames, _, _ = file.shape
        return torch.cat(list(file.read(1, 1))).squeeze(2).unflatten(0, (batch, frames)).transpose(1, 2)

    return save_and_read


@pytest.mark.parametrize(
    ("name", "saved", "meant"),
    [
        pytest.param("wan2.1", CLIP[0], CLIP, id="video CTHW"),
        pytest.param("wan2.1", CLIP[0].permute(1, 2, 3, 0), CLIP, id="video THWC"),
        pytest.param("wan2.1", CLIP.permute(0, 2, 3, 4, 1), CLIP, id="video BTHWC"),
        pytest.param("wan2.1", CLIP.transpose(1, 2), CLIP, id="video BTCHW"),
        pytest.param("wan2.1", STILLS[:1, :, 0], STILLS[:1], id="video BCHW"),
        pytest.param("wan2.1", STILLS[0, :, 0], STILLS[:1], id="video CHW"),
        pytest.param("wan2.1", STILLS, STILLS, id="video, a batch of stills"),
        pytest.param("sdxl", STILLS[0, :, 0], STILLS[:1], id="image CHW"),
        pytest.param("sdxl", STILLS[0, :, 0].permute(1, 2, 0), STILLS[:1], id="image HWC"),
        pytest.param("sdxl", STILLS[:, :, 0], STILLS, id="image BCHW"),
        pytest.param("sdxl", STILLS[:, :, 0].permute(0, 2, 3, 1), STILLS, id="image BHWC"),
    ],
)
def test_the_place_of_the_channels_tells_the_layout(read, caplog, name, saved, meant):
    assert torch.equal(read(name, saved), meant) and "ambiguous" not in caplog.text


def test_an_ambiguous_layout_is_refused_until_it_is_stated(read):
    clip = noise(1, 4, 3, 5, 4)  # as wide as it has channels
    with pytest.raises(InputError, match=r"ambiguous.*CTHW or THWC.*--latent-layout"):
        read("wan2.1", clip[0])
    assert torch.equal(read("wan2.1", clip[0], "cthw"), clip)
    assert torch.equal(read("wan2.1", clip[0].permute(3, 1, 0, 2), "WTCH"), clip)


def test_even_halovaes_own_layout_is_not_guessed(read):
    clip = noise(1, 4, 4, 5, 7)
    with pytest.raises(InputError, match="could be BCTHW or BTCHW"):
        read("wan2.1", clip)
    assert torch.equal(read("wan2.1", clip, "BCTHW"), clip)


def test_a_batch_of_stills_for_a_video_vae_may_be_a_clip(read):
    with pytest.raises(InputError, match="could be BCHW or TCHW"):
        read("wan2.1", STILLS[:, :, 0])
    assert torch.equal(read("wan2.1", STILLS[:, :, 0], "BCHW"), STILLS)


@pytest.mark.parametrize(
    ("name", "shape"), [("sdxl", (1, 256, 16)), ("flux2", (1, 256, 24)), ("flux2", (1, 1, 256, 24))]
)
def test_a_transformers_tokens_are_not_taken_for_a_picture(read, name, shape):
    with pytest.raises(InputError, match="tokens"):
        read(name, noise(*shape))


@pytest.mark.parametrize(("name", "shape"), [("sdxl", (8, 5, 7)), ("sdxl", (2, 8, 5, 7)), ("wan2.1", (1, 8, 3, 5, 7))])
def test_a_trainers_cache_of_moments(read, name, shape):
    with pytest.raises(InputError, match="a mean joined to its log-variance"):
        read(name, noise(*shape))


@pytest.mark.parametrize(
    ("layout", "message"), [("CTHW", "has 4 axes"), ("BCTHH", "takes C, H, W"), ("NCDHW", "found")]
)
def test_a_layout_that_the_file_cannot_have(read, layout, message):
    with pytest.raises(InputError, match=message):
        read("wan2.1", CLIP, layout)
