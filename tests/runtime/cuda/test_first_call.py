"""The default path on a GPU, from an empty cache of kernels: trained weights, real pictures and compiled kernels."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from safetensors.torch import load_file
from support import DATA, error, noise, run_part, slow
from tiny_autoencoders import golden, needs_taef2

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES, measure
from halovae.errors import BackendError
from halovae.runtime.backends.triton.kernels import common, epilogue

# Two threads meet in the parser only if the collector runs there. So it runs often, and lets the other thread in.
FIRST_DECODE = """
import gc, sys, time, torch, halovae
vae = halovae.load(sys.argv[1])
gc.set_threshold(100)
gc.callbacks.append(lambda *_: time.sleep(1e-6))
torch.save((vae.backend, vae.decode(torch.load(sys.argv[2]), device="cpu")), sys.argv[2])
"""


def test_the_first_decode_of_a_process_compiles_on_threads(gpu, few_layers, few_layers_bundle, tmp_path):
    z, file = photograph()[:, :, None, :6, :5], tmp_path / "z.pt"
    z = few_layers.encode(torch.cat([z[..., :4]] * 3, dim=2))[:, :4]
    torch.save(z, file)
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "kernels")}
    subprocess.run(
        [sys.executable, "-c", FIRST_DECODE, few_layers_bundle("float16"), file], env=environment, check=True
    )
    backend, result = torch.load(file)
    assert backend == "triton" and error(result, few_layers.decode(z)) < TOLERANCES["float16"]


def test_a_new_size_compiles_nothing(gpu, few_layers_bundle, monkeypatch):
    with halovae.load(few_layers_bundle()) as vae:
        vae.warmup((8, 4), parts=["decoder"])
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"]))
        vae.warmup((2, 2), (32, 6), parts=["decoder"])
    assert vae.backend == "triton" and compiled == []


@triton.jit
def epilogue_kernel(x):
    triton.language.static_assert(False, "this GPU is too old")


def test_a_kernel_that_does_not_compile_is_named(gpu, few_layers_bundle, monkeypatch):
    def run_the_faulty_one(kernel, grid, device, *threads, **arguments):
        common.run_kernel(epilogue_kernel, grid, device, x=0)

    with halovae.load(few_layers_bundle()) as vae:
        assert vae.backend == "triton"
        monkeypatch.setattr(epilogue, "run_kernel", run_the_faulty_one)
        with pytest.raises(BackendError, match=r"epilogue_kernel \(.*this GPU is too old.*--backend torch"):
            vae.decode(noise(1, 4, 2, 2))
        assert vae.backend == "triton"


def photograph():
    return load_file(DATA / "taef2_io.safetensors")["picture"] / 127.5 - 1


def assert_as_validate_would(bundle, cases):
    """`cases` has each part's input and reference."""
    for tiles in (1, 3):
        with halovae.load(bundle, tiles=tiles) as vae:
            for part, (x, expected) in cases.items():
                result = run_part(vae, part, x).cpu()
                metrics = measure(vae.info.traits, part, result[:, :, None], expected[:, :, None], dim=3, borders=[])
                print(f"{part} in {tiles} tiles, {tuple(x.shape)}: off by {metrics.relative_error:.1e}")
                assert (vae.backend, vae.dtype, vae.last_plan.tiles) == ("triton", torch.float16, tiles)
                assert metrics.within(TOLERANCES[Bundle(bundle).part(part).dtype])


@needs_taef2
@pytest.mark.parametrize("parts", [["decoder"], slow(["encoder", "decoder"])], ids=" and ".join)
def test_taef2_against_its_authors_results(gpu, family_bundle, no_kernels_yet, parts):
    assert_as_validate_would(family_bundle("taef2", "float16"), {part: golden("taef2", part) for part in parts})


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "dtype"), [("stabilityai/sd-vae-ft-mse", "float16"), ("stabilityai/sdxl-vae", None)])
def test_stable_diffusions_vae_against_diffusers(gpu, bundle_cache, no_kernels_yet, name, dtype):
    diffusers = pytest.importorskip("diffusers")
    original, pixels = diffusers.AutoencoderKL.from_pretrained(name).requires_grad_(False), photograph()
    posterior = original.encode(pixels).latent_dist
    decoded = original.decode(posterior.mean).sample
    bundle = bundle_cache.get(name, lambda folder: halovae.export(name, folder, dtype=dtype))
    assert_as_validate_would(bundle, {"encoder": (pixels, posterior.parameters), "decoder": (posterior.mean, decoded)})


def test_a_default_that_is_slower_than_eager_says_so(cuda, few_layers_bundle, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert halovae.load(few_layers_bundle(), backend="torch").backend == "torch" and caplog.text == ""
    assert halovae.load(few_layers_bundle()).backend == "torch" and "slower than eager PyTorch" in caplog.text
