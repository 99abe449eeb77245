"""What a host has set in torch for its own model does not change halovae's results, or its memory."""

import logging
import subprocess
import sys

import pytest
import torch
from cuda_double import simulated_cuda
from support import noise

import halovae
from halovae._util.devices import full_precision
from halovae.exporters import precision
from halovae.runtime.backends.triton.winograd import tiled_weights

Z = noise(1, 4, 1, 2, 2)


@pytest.fixture
def a_host_that_wants_speed(monkeypatch):
    """As ComfyUI's --fast does."""
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_float32_matmul_precision("high")
    yield
    found = torch.backends.cuda.matmul.allow_fp16_accumulation, torch.get_float32_matmul_precision()
    torch.backends.cuda.matmul.allow_fp16_accumulation = False
    torch.set_float32_matmul_precision("highest")
    assert found == (True, "high") and torch.backends.cudnn.benchmark and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("backend", "dtype"), [("torch", "float16"), ("torch", "float32"), ("triton", "float32")])
def test_products_are_exact(few_layers_bundle, a_host_that_wants_speed, cuda, backend, dtype):
    halovae.load(few_layers_bundle(dtype), backend=backend).decode(Z)
    assert {(product.is_convolution, product.is_inexact) for product in cuda.products} == {
        (True, False),
        (False, False),
    }


def test_winograds_weights_are_exact(a_host_that_wants_speed, cuda):
    tiled_weights(noise(8, 8, 3, 3).half().cuda())
    assert {product.is_inexact for product in cuda.products} == {False}


def is_timed(bundle, memory=None, **settings):
    with simulated_cuda(**settings) as machine:
        halovae.load(bundle, backend="torch", memory=memory).decode(Z)
    (timed,) = {product.is_timed for product in machine.products if product.is_convolution}
    return timed


def test_cudnn_times_its_algorithms_only_if_the_host_asks_and_has_room(few_layers_bundle, monkeypatch):
    bundle = few_layers_bundle("float16")
    assert not is_timed(bundle)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert is_timed(bundle)
    assert not is_timed(bundle, memory="1GiB")
    assert not is_timed(bundle, allocator="cudaMallocAsync")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not is_timed(bundle)


def test_a_host_that_uses_torchs_new_settings_for_tf32():
    """Then reading the old ones raises. A process cannot go back from that, so this has one of its own."""
    program = (
        "import torch; from halovae._util.devices import full_precision\n"
        "conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul\n"
        "torch.backends.cudnn.rnn.fp32_precision, matmul.fp32_precision = 'ieee', 'tf32'\n"
        "with full_precision(): print(conv.fp32_precision, matmul.fp32_precision)\n"
        "print(conv.fp32_precision, matmul.fp32_precision)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["ieee"] * 2 + ["tf32"] * 2


def test_the_hosts_other_threads_can_read_the_old_settings_meanwhile(a_host_that_wants_speed):
    with full_precision():
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float32"), ((8, 0), "bfloat16")])
def test_accelerate_chooses_bfloat16_only_where_the_gpu_has_it(capability, dtype, tmp_path, monkeypatch):
    from families import narrow

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(precision, "_needed_dtype", lambda trial: "bfloat16" if trial.part == "decoder" else "float16")
    original = narrow("flux1")
    with simulated_cuda(capability=capability):
        vae = halovae.accelerate(original, backend="torch", device="cuda").vae
        assert (vae.encoder_dtype, vae.dtype) == (torch.float16, getattr(torch, dtype))


def test_convolutions_without_cudnn_are_named(few_layers_bundle, caplog, monkeypatch):
    with simulated_cuda(capability=(7, 5)), caplog.at_level(logging.WARNING, "halovae"):
        halovae.load(few_layers_bundle("float16"), backend="torch")
        halovae.load(few_layers_bundle("bfloat16"), backend="torch")
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        halovae.load(few_layers_bundle("float16"), backend="torch")
    lacking, disabled = caplog.messages
    assert "no bfloat16" in lacking and "--dtype float32" in lacking and "cudnn.enabled" in disabled
