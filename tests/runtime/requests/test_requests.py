"""Requests do not affect each other, and bad ones get a quick, clear error."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_bundles import small_model, write_model
from support import error, noise, overflow_the_result, quick_vae

import halovae
from halovae.errors import BackendError, BundleError, InputError, MemoryLimitError, NonFiniteError

Z = noise(1, 4, 4, 3, 2)


@pytest.fixture
def vae(bundle):
    return quick_vae(bundle, tiles=2)


def banks(vae):
    return vae._executor.open_bank_bytes("device")


def test_streams_interleave_with_each_other_and_with_whole_calls(model, vae):
    clips = [Z, noise(1, 4, 4, 3, 2, seed=1), noise(2, 4, 4, 6, 4, seed=2)]
    results = [[] for _ in clips]
    for chunks in zip(*(vae.decode_stream(clip.split(1, dim=2)) for clip in clips), strict=True):
        for result, chunk in zip(results, chunks, strict=True):
            result.append(chunk)
        vae.encode(noise(1, 3, 5, 16, 16))
    for result, clip in zip(results, clips, strict=True):
        assert error(torch.cat(result, dim=2), model.decode(clip)) < 1e-4
    assert banks(vae) == 0


def test_abandoned_and_failed_streams_leave_nothing(model, vae):
    def failing():
        yield Z[:, :, :2]
        raise ConnectionError

    stream = vae.decode_stream(Z.split(1, dim=2))
    next(stream)
    assert banks(vae) > 0
    del stream
    gc.collect()
    assert banks(vae) == 0
    with pytest.raises(ConnectionError):
        list(vae.decode_stream(failing()))
    with pytest.raises(InputError, match="must stay"):
        list(vae.decode_stream([Z, noise(1, 4, 1, 2, 2)]))
    assert banks(vae) == 0
    assert error(vae.decode(Z), model.decode(Z)) < 1e-4


def test_threads(model, vae):
    clips = [noise(1, 4, 3, 2 + seed % 3, 2, seed=seed) for seed in range(8)]

    def request(index):
        return vae.decode(clips[index]) if index % 2 else torch.cat(list(vae.decode_stream([clips[index]])), dim=2)

    with ThreadPoolExecutor(4) as threads:
        for result, clip in zip(threads.map(request, range(8)), clips, strict=True):
            assert error(result, model.decode(clip)) < 1e-4


def test_results_belong_to_the_caller(vae):
    results = [vae.decode(Z), *vae.decode_stream([Z]), vae.encode(noise(1, 3, 1, 24, 16)).mean]
    copies = [result.clone() for result in results]
    vae.decode(-Z)
    vae._executor._arenas["device"].zero_()
    assert all(map(torch.equal, results, copies))


def test_a_stream_may_reuse_its_input_buffer(model, vae):
    pixels, buffer = noise(1, 3, 9, 16, 16), torch.empty(1, 3, 3, 16, 16)
    posteriors = vae.encode_stream(buffer.copy_(piece) for piece in pixels.split(3, dim=2))
    assert error(torch.cat([posterior.moments for posterior in posteriors], dim=2), model.encode(pixels)) < 1e-4


@pytest.mark.parametrize(
    "disguise",
    [
        lambda z: z.transpose(3, 4).contiguous().transpose(3, 4),
        lambda z: z.contiguous(memory_format=torch.channels_last_3d),
        lambda z: z.double(),
        lambda z: z.bfloat16(),
        lambda z: z.clone().requires_grad_(),
    ],
)
def test_inputs_in_any_layout_or_type(model, vae, disguise):
    z = Z.bfloat16().float()
    result = vae.decode(disguise(z))
    assert result.dtype == torch.float32 and error(result.detach(), model.decode(z)) < 1e-4


def test_the_callers_modes_change_nothing(few_layers, few_layers_bundle):
    with halovae.load(few_layers_bundle(), backend="torch", device="cpu") as vae:
        with torch.inference_mode(), torch.autocast("cpu"):
            inside = vae.decode(Z)
        assert error(inside, few_layers.decode(Z)) < 1e-4 and torch.equal(vae.decode(Z), inside)


@pytest.mark.parametrize(
    ("method", "x", "message"),
    [
        ("decode", Z.numpy(), "must be a torch.Tensor"),
        ("decode", Z[0, 0], r"\(B, C, T, H, W\)"),
        ("decode", Z.long(), "floating-point"),
        ("decode", Z[:, :, :0], "empty axis"),
        ("decode", Z[:0], "empty axis"),
        ("decode", Z / 0, "NaN or infinity"),
        ("decode", Z * torch.nan, "NaN or infinity"),
        ("decode", torch.zeros(1, 4, 1, 1, 2049), "beyond the limits"),
        ("encode", torch.zeros(1, 3, 1, 20, 16), "multiples of 8"),
        ("encode", torch.zeros(1, 4, 1, 16, 16), "3 channels, found 4"),
    ],
)
def test_bad_input(vae, method, x, message):
    with pytest.raises(InputError, match=message):
        getattr(vae, method)(x)


def test_latents_of_another_vae_are_recognised(family_bundle):
    with pytest.raises(InputError, match=r"Wan 2\.2 .* 16 channels belong to .*Wan 2\.1"):
        quick_vae(family_bundle("wan2.2")).decode(torch.zeros(1, 16, 1, 2, 2))


@pytest.mark.parametrize(
    "options",
    [{"tiles": 0}, {"memory": "lots"}, {"gather": "some"}, {"backend": "tvm"}, {"timeout": 0}, {"group": 1}],
    ids=str,
)
def test_bad_options(bundle, options):
    with pytest.raises(InputError):
        halovae.load(bundle, **options)


def test_what_a_bundle_cannot_do(exported):
    with pytest.raises(BundleError, match="without its encoder"):
        quick_vae(exported(parts=("decoder",))).encode(torch.zeros(1, 3, 8, 8))
    with pytest.raises(InputError, match="--whole"):
        halovae.load(exported(whole=True, parts=("decoder",)), tiles=2)
    with pytest.raises(BackendError, match="no bfloat16"):
        halovae.load(exported("bfloat16"), backend="onnxruntime", device="cpu")


def test_the_backend_that_is_taken_is_logged(exported, caplog):
    with caplog.at_level(logging.INFO, "halovae"):
        assert halovae.load(exported("bfloat16"), device="cpu").backend == "torch"
    assert "passing over onnxruntime" in caplog.text and "runs on torch, cpu" in caplog.text


def test_float16_overflow_raises_and_suggests_a_dtype(tmp_path):
    model = small_model()
    next(model.decoder.parameters()).mul_(3e4)
    write_model(model, tmp_path, "float16")
    with pytest.raises(NonFiniteError, match="bfloat16"):
        halovae.load(tmp_path, backend="torch").decode(Z * 9)


def test_a_clamp_does_not_hide_an_infinity(family_bundle):
    vae = quick_vae(family_bundle("wan2.1"))
    with vae.trace(overflow_the_result(family_bundle("wan2.1"))), pytest.raises(NonFiniteError):
        vae.decode(Z[:, :, :1])


def test_running_out_of_memory_leaves_it_usable(model, vae):
    def exhaust(step):
        if step.chunk == 2 and step.kind == "stage":
            raise torch.OutOfMemoryError

    with vae.trace(exhaust), pytest.raises(MemoryLimitError):
        vae.decode(Z)
    assert banks(vae) == 0 and error(vae.decode(Z), model.decode(Z)) < 1e-4


def test_warmup_release_close_and_counters(model, exported):
    with halovae.load(exported(parts=("decoder",)), backend="torch", device="cpu") as vae:
        executor = vae._executor
        vae.warmup((24, 16))
        loaded, bound, before = dict(executor.backend._loaded), dict(executor._bound), vae.counters
        vae.decode(Z)
        assert executor.backend._loaded == loaded and executor._bound == bound
        assert vae.counters.frames_decoded == before.frames_decoded + 13 and vae.counters.seconds > before.seconds

        stream = vae.decode_stream(Z.split(1, dim=2))
        first = next(stream)
        vae.release()
        assert executor.pools["device"].held_bytes == banks(vae) > 0 and executor.backend.weight_bytes() == 0
        assert error(torch.cat([first, next(stream)], dim=2), model.decode(Z[:, :, :2])) < 1e-4
        complete = vae.decode_stream([Z[:, :, :1]])
        next(complete)
    assert list(complete) == []
    assert executor.pools["device"].held_bytes == executor.backend.weight_bytes() == 0
    for request in (lambda: next(stream), lambda: vae.decode(Z)):
        with pytest.raises(InputError, match="closed"):
            request()
