"""The nodes, against a double of ComfyUI. With HALOVAE_COMFYUI set to a checkout, also against that."""

import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import comfy_double
import pytest
import torch
from comfy_double import RESERVED_BYTES, Interrupted, StockVAE
from families import CONFIGS, UNSTATED, narrow
from original_names import as_mochis_authors_run_it
from support import error, noise, slow_except

from halovae.errors import BundleError, CheckpointError, InputError, MemoryLimitError
from halovae.integrations import comfyui
from halovae.models.registry import from_checkpoint
from halovae.runtime.backends.torch.backend import Torch
from scripts import install_comfyui

pytestmark = pytest.mark.usefixtures("shared_cache")

ACCELERATE, LOAD = (comfyui.NODE_CLASS_MAPPINGS[name] for name in ("HalovaeAccelerateVAE", "HalovaeLoadBundle"))
NAMES = ["sdxl", "flux2", "wan2.1", "wan2.2", "seedvr2", "h3", "ltx2.3", "taesd", "hunyuan1.0", "cogvideox"]


def run_node(node, **inputs):
    """As ComfyUI does, with each widget that is not given at its default."""
    for name, (kind, *options) in node.INPUT_TYPES()["required"].items():
        if name not in inputs:
            inputs[name] = kind[0] if isinstance(kind, list) else options[0]["default"]
    with torch.inference_mode():
        (result,) = getattr(node(), node.FUNCTION)(**inputs)
    return result


@pytest.fixture(autouse=True)
def host(monkeypatch, tmp_path):
    return comfy_double.install(monkeypatch, tmp_path / "models")


@pytest.fixture
def accelerate(monkeypatch):
    def accelerated(stock, **options):
        """A state dict does not tell all of a narrow model's settings, as it does for the released ones."""
        config = {"groups": 4} if stock.name == "seedvr2" else dict(UNSTATED.get(stock.name, {}))
        if stock.name == "h3":
            config |= {key: CONFIGS["h3"][1][key] for key in ("latents_mean", "latents_std")}
        monkeypatch.setattr(
            "halovae.integrations.comfyui.vae.from_checkpoint",
            lambda checkpoint, family, overrides: from_checkpoint(checkpoint, family, config | (overrides or {})),
        )
        return run_node(ACCELERATE, vae=stock, backend="torch", **options)

    return accelerated


@pytest.fixture
def load(tmp_path, family_bundle, bundle):
    stated = {"taesd": {"config": {"vae_scale": 1}}}

    def loaded(name, **options):
        folder = tmp_path / "models" / "halovae" / name
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.symlink_to(bundle if name == "seedvr2" else family_bundle(name, **stated.get(name, {})))
        return run_node(LOAD, bundle=name, backend="torch", **options)

    return loaded


def test_a_tiny_autoencoders_bundle_must_know_the_scale_of_comfyuis_latents(tmp_path, family_bundle):
    (tmp_path / "models/halovae").mkdir(parents=True)
    (tmp_path / "models/halovae/bare").symlink_to(family_bundle("taesd"))
    with pytest.raises(InputError, match="vae_scale"):
        run_node(LOAD, bundle="bare", backend="torch")


def pictures(count, height=35, width=50):
    return noise(count, height, width, 3).sigmoid()


QUICK_CASES = [(name, "load") for name in NAMES if name not in ("wan2.2", "hunyuan1.0")]
QUICK_CASES += [("sdxl", "accelerate"), ("h3", "accelerate")]


@pytest.mark.parametrize(("name", "node"), slow_except(product(NAMES, ["load", "accelerate"]), *QUICK_CASES))
def test_each_family_keeps_its_conventions(accelerate, load, name, node):
    """The pictures need cropping, and the frames do not fill the last latent frame."""
    stock = StockVAE(name)
    members = dict(vars(stock))
    vae = accelerate(stock) if node == "accelerate" else load(name)
    pixels = pictures({"h3": 25, "seedvr2": 5, "ltx2.3": 9}.get(name, 7))
    latents = stock.encode(pixels)
    wanted = stock.decode(latents)
    with torch.inference_mode():
        assert error(vae.encode(pixels), latents) < 1e-4
        assert error(vae.decode(latents), wanted) < 1e-4
    assert isinstance(vae, comfy_double.VAE) and vars(stock) == members

    if node == "load":
        assert vae.latent_channels == latents.shape[1] and vae.spacial_compression_encode() == stock.downscale_ratio
        if stock.latent_dim == 3:
            assert vae.downscale_ratio[0](len(pixels)) == latents.shape[2]
            assert vae.upscale_ratio[0](latents.shape[2]) == wanted.shape[1]


def test_the_tiled_methods_give_the_exact_result(load):
    vae, pixels = load("wan2.1"), pictures(5)
    tiles = {"tile_x": 2, "tile_y": 2, "overlap": 1, "tile_t": 2, "overlap_t": 1}
    latents = vae.encode(pixels)
    assert torch.equal(vae.encode_tiled(pixels, **tiles), latents)
    assert torch.equal(vae.clone().decode_tiled(latents, **tiles), vae.decode(latents))


def test_other_layouts(load):
    vae, stock = load("seedvr2"), StockVAE("seedvr2")
    clips = pictures(10, 16, 24).unflatten(0, (2, 5))
    latents = stock.encode(clips)
    assert error(vae.encode(clips), latents) < 1e-4
    assert error(vae.decode(latents.flatten(1, 2)), stock.decode(latents)) < 1e-4

    still = noise(2, 4, 3, 2)
    assert error(load("sdxl").decode(still[:, :, None]), StockVAE("sdxl").decode(still)) < 1e-4
    assert load("wan2.1").encode(pictures(1)).shape == (1, 4, 1, 4, 6)


def test_the_original_decodes_a_still_of_h3(accelerate):
    stock = StockVAE("h3")
    vae = accelerate(stock)
    stock.decode = lambda latents: "by the original"
    assert vae.decode(noise(1, 6, 1, 2, 2)) == "by the original"


def test_hunyuan_video_keeps_its_causal_mask_and_says_so(accelerate, caplog):
    stock, pixels = StockVAE("hunyuan1.5"), pictures(5)
    with_the_mask = stock.encode
    stock.encode = lambda frames: with_the_mask(frames) * (1 if len(frames) == 1 else 1.06)
    assert error(accelerate(stock).encode(pixels), with_the_mask(pixels)) < 1e-4
    assert "clips differ from ComfyUI's" in caplog.text


@pytest.mark.exhaustive
def test_segments_stay_those_of_diffusers_and_it_says_so(accelerate, caplog):
    stock, pixels = StockVAE("cogvideox"), pictures(9)
    in_segments = stock.encode
    stock.encode = lambda frames: in_segments(frames) * (1 if len(frames) == 1 else 1.06)
    assert error(accelerate(stock).encode(pixels), in_segments(pixels)) < 1e-4
    assert "divides it as diffusers does; so clips differ from ComfyUI's" in caplog.text


def test_it_has_room_made_shows_progress_and_gives_all_back(load, host):
    vae, latents = load("wan2.1"), noise(1, 4, 6, 4, 6)
    vae.decode(latents)
    runtime = vae.hosted.vae
    ((room, device),) = host.rooms
    planned = runtime.last_plan.device_bytes
    assert vae.memory_used_decode(latents.shape, torch.float32) == planned
    assert planned + RESERVED_BYTES < room < 1.1 * planned + RESERVED_BYTES and device == runtime.device
    assert host.progress[0] == (0, 6) and host.progress[-1] == (6, 6) and len(host.progress) > 2
    assert runtime._executor.backend.weight_bytes() == runtime._executor.pools["device"].held_bytes == 0


@pytest.mark.parametrize(("name", "shape"), [("flux2", (1, 24, 3, 5)), ("seedvr2", (1, 8, 3, 5))])
def test_the_estimates_follow_the_conventions(load, name, shape):
    vae = load(name)
    pixels = vae.decode(noise(*shape))
    assert vae.memory_used_decode(shape, torch.float32) == vae.hosted.vae.last_plan.device_bytes
    vae.encode(pixels)
    assert vae.memory_used_encode(pixels.movedim(-1, 1).shape, torch.float32) == vae.hosted.vae.last_plan.device_bytes


def test_cancelling(load, host):
    vae, latents = load("wan2.1"), noise(1, 4, 9, 2, 2)
    host.cancel_after = 2
    with pytest.raises(Interrupted):
        vae.decode(latents)
    assert len(host.progress) == 2 and vae.hosted.vae._executor.backend.weight_bytes() == 0
    assert error(vae.decode(latents), StockVAE("wan2.1").decode(latents)) < 1e-4


def test_a_lack_of_memory_is_an_error_of_halovae(load, monkeypatch):
    with pytest.raises(MemoryLimitError, match="give it more memory"):
        load("sdxl", memory=1e-5).decode(noise(1, 4, 8, 8))

    def run_out(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Torch, "write_result", run_out)
    with pytest.raises(MemoryLimitError, match="ran out of memory"):
        load("sdxl").decode_tiled(noise(1, 4, 8, 8))


def test_a_vae_with_other_conventions_is_refused(accelerate):
    stock = StockVAE("wan2.1")
    stock.latent_statistics = lambda: (0, 1.01)
    with pytest.raises(CheckpointError, match=r"encoder .* is off the original by 0\.01"):
        accelerate(stock)
    stock.get_sd = lambda: {"taesd_decoder.1.weight": torch.zeros(1)}
    with pytest.raises(CheckpointError, match="this VAE is not a supported VAE"):
        accelerate(stock)


def test_weights_come_from_the_original(accelerate, load):
    stock = StockVAE("wan2.1")
    twice = accelerate(accelerate(stock))
    assert twice.original is stock and twice.get_sd().keys() == stock.get_sd().keys()
    with pytest.raises(InputError, match="weights are in its bundle"):
        load("wan2.1").get_sd()


def test_bundles_are_listed_and_no_other_path_is_opened(load, tmp_path, bundle):
    assert LOAD.INPUT_TYPES()["required"]["bundle"] == ([],)
    load("sdxl")
    copied = shutil.copytree(bundle, tmp_path / "models/halovae/a copy")
    assert LOAD.INPUT_TYPES()["required"]["bundle"] == (["a copy", "sdxl"],)
    before = LOAD.IS_CHANGED("a copy", gpus=1)
    os.utime(copied / "manifest.json", ns=(1, 1))
    assert LOAD.IS_CHANGED("a copy", gpus=1) != before
    for name in (str(bundle), "../halovae/sdxl"):
        with pytest.raises(BundleError, match="has no bundle"):
            run_node(LOAD, bundle=name)


def test_the_example_workflow_fits_the_node():
    (path,) = Path(comfyui.__file__).parent.glob("example_workflows/*.json")
    (node,) = [node for node in json.loads(path.read_text())["nodes"] if node["type"] in comfyui.NODE_CLASS_MAPPINGS]
    _, *widgets = ACCELERATE.INPUT_TYPES()["required"].values()
    assert node["widgets_values"] == [options.get("default", kind[0]) for kind, options in widgets]


@pytest.mark.parametrize("pip_exit_code", [0, 1])
def test_the_installer(tmp_path, monkeypatch, pip_exit_code):
    commands = []

    def pip(command):
        commands.append(command)
        return subprocess.CompletedProcess(command, pip_exit_code)

    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setattr(sys, "argv", ["install_comfyui.py", str(tmp_path), "--extras", "build"])
    with pytest.raises(SystemExit):
        install_comfyui.main()
    assert not commands

    (tmp_path / "custom_nodes").mkdir()
    if pip_exit_code == 0:
        install_comfyui.main()
    else:
        with pytest.raises(SystemExit, match="pip has failed"):
            install_comfyui.main()
    *_, project, pinned_torch = commands[0]
    assert project.endswith("[export,build]") and pinned_torch.startswith(f"torch=={torch.__version__.split('+')[0]}")
    installed = sorted(path.name for path in tmp_path.glob("custom_nodes/*/**/*.*"))
    assert installed == (["__init__.py", "halovae_round_trip.json"] if pip_exit_code == 0 else [])


@pytest.mark.skipif("HALOVAE_COMFYUI" not in os.environ, reason="HALOVAE_COMFYUI names no checkout of ComfyUI")
@pytest.mark.parametrize("name", ["sd", "flux1", "flux2", "wan2.1", "wan2.2", "taesd", "taehv", "ltx2.3"])
def test_a_real_checkout(name, tmp_path):
    program = Path(comfy_double.__file__).with_name("real_comfyui.py")
    command = [sys.executable, program, os.environ["HALOVAE_COMFYUI"], name, tmp_path]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(install_comfyui.PROJECT)})
    if done.returncode == 77:
        pytest.skip(f"this version of ComfyUI lacks {name}")
    assert done.returncode == 0


def test_the_node_keeps_comfyuis_vae_if_only_the_torch_backend_is_ready(cuda, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    stock = StockVAE("sdxl")
    stock.device = torch.device("cuda", 0)
    assert run_node(ACCELERATE, vae=stock) is stock and "the original VAE stays" in caplog.text


@pytest.mark.exhaustive
def test_mochi_decodes_as_comfyui_does_and_not_as_diffusers(accelerate):
    stock, pixels = StockVAE("mochi", as_mochis_authors_run_it(narrow("mochi"))), pictures(13)
    vae, latents = accelerate(stock), stock.encode(pixels)
    assert error(vae.encode(pixels), latents) < 1e-4 and error(vae.decode(latents), stock.decode(latents)) < 1e-4
