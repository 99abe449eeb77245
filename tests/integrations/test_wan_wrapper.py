"""`as_wan_wrapper`, called as the real-time hosts call theirs, against diffusers' Wan and the golden TAEHV."""

import copy

import pytest
import torch
from families import expected, reference, sample
from support import error, quick_vae
from tiny_autoencoders import golden

import halovae
from halovae.errors import InputError

Z, X = sample("wan2.1", "decoder", 6, 2, 3), sample("wan2.1", "encoder", 6, 2, 3)
CHANNELS = Z.shape[1]
MEAN, STD = (torch.tensor(reference("wan2.1").config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
LATENT = ((Z - MEAN) / STD).transpose(1, 2)  # as a host has it


@pytest.fixture
def wan(family_bundle):
    return quick_vae(family_bundle("wan2.1"))


@pytest.fixture
def tiny(family_bundle):
    return quick_vae(family_bundle("taew2_1"))


@pytest.fixture
def wrapper(wan):
    return halovae.as_wan_wrapper(wan)


def decoded(latents=6):
    return expected("wan2.1", "decoder", Z[:, :, :latents]).transpose(1, 2)


def mean_of(pixels):
    return expected("wan2.1", "encoder", pixels)[:, :CHANNELS]


def encoded(pixels):
    return ((mean_of(pixels) - MEAN) / STD).transpose(1, 2)


def in_blocks(call, blocks, dim=1, **options):
    return torch.cat([call(block, **options) for block in blocks], dim=dim)


def test_self_forcing_has_whole_clips(wrapper, wan):
    for _ in range(2):
        assert error(wrapper.decode_to_pixel(LATENT), decoded()) < 1e-4
        assert error(wrapper.encode_to_latent(X[:, :, :11]), encoded(X[:, :, :9])) < 1e-4
    assert wan._executor.open_bank_bytes("device") == 0


@pytest.mark.parametrize(
    "end",
    [
        lambda wrapper: wrapper.model.clear_cache(),
        lambda wrapper: wrapper.clear_cache(),
        lambda wrapper: setattr(wrapper.model, "first_decode", True),
        lambda wrapper: wrapper.decode_to_pixel(LATENT[:, :1]),
        lambda wrapper: wrapper.encode_to_latent(X[:, :, :1]),
    ],
)
def test_blocks_continue_a_clip_until_the_host_ends_it(wrapper, wan, end):
    for _ in range(2):
        assert error(in_blocks(wrapper.decode_to_pixel, LATENT.split(3, dim=1), use_cache=True), decoded()) < 1e-4
        end(wrapper)
        assert wan._executor.open_bank_bytes("device") == 0


def test_stream_diffusion_encodes_to_wans_own_latents(wrapper):
    blocks = X.split([5, 4, 12], dim=2)
    assert error(in_blocks(wrapper.stream_encode, blocks, dim=2), mean_of(X)) < 1e-4
    assert (wrapper.model.first_encode, wrapper.model.first_decode) == (False, True)
    wrapper.model.first_encode = True
    assert error(in_blocks(wrapper.stream_encode, blocks, dim=2, is_scale=True).transpose(1, 2), encoded(X)) < 1e-4
    assert error(in_blocks(wrapper.stream_decode_to_pixel, LATENT.split([2, 1, 3], dim=1)), decoded()) < 1e-4
    assert error(wrapper.decode(LATENT).transpose(1, 2), decoded()) < 1e-4


def test_scope_streams_by_default_and_encodes_stills_in_between(wrapper):
    for _ in range(2):
        wrapper.clear_cache()
        wrapper.encode_to_latent(-X[:, :, :13], encoder_cache=wrapper.create_encoder_cache())  # the next starts again
        first = wrapper.encode_to_latent(X[:, :, :13])
        start = wrapper.decode_to_pixel(LATENT[:, :3], use_cache=True)
        assert error(wrapper.encode_to_latent(-X[:, :, :1], use_cache=False), encoded(-X[:, :, :1])) < 1e-4
        with_a_spare_frame = torch.cat([X[:, :, 13:17], X[:, :, :1]], dim=2)
        rest = in_blocks(wrapper.encode_to_latent, [with_a_spare_frame, X[:, :, 17:]])
        assert error(torch.cat([first, rest], dim=1), encoded(X)) < 1e-4
        assert error(torch.cat([start, wrapper.decode_to_pixel(LATENT[:, 3:], use_cache=True)], 1), decoded()) < 1e-4


def test_scopes_defaults_and_its_first_blocks_of_12_frames(wrapper):
    wrapper.clear_cache()
    wrapper.encode_to_latent(-X[:, :, :12])
    assert error(wrapper.encode_to_latent(X[:, :, :12]), encoded(X[:, :, :9])) < 1e-4
    assert error(in_blocks(wrapper.decode_to_pixel, LATENT.split(3, dim=1)), decoded()) < 1e-4


def test_offload_releases_the_weights_after_each_block(wrapper, wan):
    start = wrapper.to("meta").stream_decode_to_pixel(LATENT[:, :3])
    assert wan._executor.backend.weight_bytes() == 0
    assert error(torch.cat([start, wrapper.stream_decode_to_pixel(LATENT[:, 3:])], dim=1), decoded()) < 1e-4


def test_scopes_stream_diffusion_pipeline(wan):
    wrapper = halovae.as_wan_wrapper(wan, normalises_encoded=False)
    assert error(wrapper.encode_to_latent(X, use_cache=True).transpose(1, 2), mean_of(X)) < 1e-4
    assert error(wrapper.decode_to_pixel(LATENT), decoded()) < 1e-4


def test_a_host_in_bfloat16(wrapper):
    wrapper = wrapper.to(device="cpu", dtype=torch.bfloat16)
    assert next(wrapper.parameters()).dtype == torch.bfloat16
    x, latent = X.bfloat16(), LATENT.bfloat16()
    in_float32 = [wrapper.encode_to_latent(x), wrapper.decode_to_pixel(latent), wrapper.stream_decode_to_pixel(latent)]
    as_given = [wrapper.stream_encode(x), wrapper.encode_to_latent(x, use_cache=False), wrapper.decode(latent)]
    assert {result.dtype for result in in_float32} == {torch.float32}
    assert {result.dtype for result in as_given} == {torch.bfloat16}
    assert error(in_float32[0], encoded(x.float())) < 1e-4 and error(in_float32[1], in_float32[2]) < 1e-5


def test_a_copy_goes_on_by_itself(wrapper):
    start = wrapper.stream_decode_to_pixel(LATENT[:, :3])
    twin = copy.deepcopy(wrapper)
    wrapper.stream_decode_to_pixel(-LATENT)
    assert error(torch.cat([start, twin.stream_decode_to_pixel(LATENT[:, 3:])], dim=1), decoded()) < 1e-4


def test_taehv(tiny):
    wrapper, (latents, pixels), (video, mean) = (
        halovae.as_wan_wrapper(tiny),
        golden("taew2_1", "decoder"),
        golden("taew2_1", "encoder"),
    )
    blocks = latents.transpose(1, 2).split(1, dim=1)
    assert error(in_blocks(wrapper.stream_decode_to_pixel, blocks).transpose(1, 2), pixels.clamp(-1, 1)) < 1e-4

    own, other = wrapper.create_encoder_cache(), wrapper.create_encoder_cache()
    results = []
    for block in video.split(4, dim=2):  # the last is short, and gives its latent frame at once
        results.append(wrapper.encode_to_latent(block, use_cache=True, encoder_cache=own))
        wrapper.encode_to_latent(-block, use_cache=True, encoder_cache=other)
    assert video.shape[2] % 4 and error(torch.cat(results, dim=1).transpose(1, 2), mean) < 1e-4


def test_one_vae_encodes_and_another_decodes(family_bundle, wan, tiny):
    encoder = quick_vae(family_bundle("wan2.1"))
    wrapper = halovae.as_wan_wrapper(wan, encoder=encoder)
    assert (
        error(wrapper.stream_encode(X), mean_of(X)) < 1e-4 and error(wrapper.decode_to_pixel(LATENT), decoded()) < 1e-4
    )
    assert (wan.counters.frames_encoded, encoder.counters.frames_decoded) == (0, 0)
    with pytest.raises(InputError, match="another shape"):
        halovae.as_wan_wrapper(tiny, encoder=wan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda wrapper: wrapper.encode_to_latent(X[:, :, :12]), "say which with `use_cache`"),
        (lambda wrapper: wrapper.decode_to_pixel(LATENT[0]), r"must be \(B, T, C, H, W\)"),
        (lambda wrapper: wrapper.stream_decode_to_pixel(LATENT * torch.nan), "NaN"),
        (lambda wrapper: wrapper.stream_encode(X[:, :, :3]), "makes no latent frame"),
        (lambda wrapper: wrapper.encode_to_latent(X, True, encoder_cache=[]), "encoder_cache"),
    ],
)
def test_a_call_that_is_refused_leaves_the_clips_alone(wrapper, call, message):
    start = wrapper.stream_decode_to_pixel(LATENT[:, :3])
    wrapper.stream_encode(X[:, :, :5])
    with pytest.raises(InputError, match=message):
        call(wrapper)
    assert error(torch.cat([start, wrapper.stream_decode_to_pixel(LATENT[:, 3:])], dim=1), decoded()) < 1e-4
    assert error(wrapper.stream_encode(X[:, :, 5:]), mean_of(X)[:, :, 2:]) < 1e-4


def test_vaes_that_do_not_fit(family_bundle, tiny):
    for name in ("sdxl", "h3"):
        with pytest.raises(InputError, match="causal video VAE"):
            halovae.as_wan_wrapper(quick_vae(family_bundle(name)))
    with pytest.raises(InputError, match="pass Wan's VAE as `encoder`"):
        halovae.as_wan_wrapper(tiny).stream_encode(X)
    with pytest.raises(InputError, match="pass Wan's VAE as `encoder`"):
        halovae.as_wan_wrapper(tiny, normalises_encoded=False)
    light = quick_vae(family_bundle("taew2_1", parts=("decoder",), config={"vae_scale": 1.0}))
    with pytest.raises(InputError, match="not normalised"):
        halovae.as_wan_wrapper(light)
