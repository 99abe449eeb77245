"""Hosts learn a family's conventions from its `Hosts` record, and never from its name."""

import ast
import re
import runpy
import shutil
from pathlib import Path

import comfy_double
import diffusers
import msgspec
import pytest
import torch
from families import checkpoint
from safetensors.torch import load_file
from support import DATA, TINY, error, noise, quick_vae

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.migrate import migrate_manifest
from halovae.errors import InputError
from halovae.integrations import comfyui
from halovae.models import registry
from halovae.models.checkpoints.readers import read_checkpoint
from halovae.models.registry import families, from_checkpoint
from halovae.nn import Hosts

PACKAGE = Path(halovae.__file__).parent
EXAMPLE = runpy.run_path(str(PACKAGE.parent / "examples/sketchvae/sketchvae.py"))
SCALE = 0.5


class Outside(EXAMPLE["Sketch"]):
    family = "outside"

    def __init__(self, config):
        super().__init__(config)
        hosts = Hosts(diffusers_class="AutoencoderKLWan", comfy_normalises=True, comfy_folds_time=True, seedvr=True)
        self.traits = msgspec.structs.replace(self.traits, hosts=hosts)

    @classmethod
    def comfy_config(cls, module):
        return {"groups": module.groups, "scaling_factor": SCALE}


MODEL = Outside(EXAMPLE["SketchConfig"](width=8, latent_channels=2, groups=2, scaling_factor=SCALE)).seed()


class OutsideInComfyUI(comfy_double.VAE):
    def __init__(self):
        super().__init__({"pixel_space_vae": None})
        self.latent_dim, self.downscale_ratio = 3, 2
        self.first_stage_model = torch.nn.Module()
        self.first_stage_model.groups = 2

    def get_sd(self):
        return MODEL.state_dict()

    def encode(self, colours):
        return SCALE * MODEL.encode(2 * colours[None].movedim(-1, 1) - 1)[:, :2]

    def decode(self, latents):
        return (MODEL.decode(latents / SCALE).movedim(1, -1) + 1) / 2


@pytest.fixture(scope="module")
def outside_bundle(tmp_path_factory):
    return halovae.export(MODEL, tmp_path_factory.mktemp("outside"), dtype="float32")


@pytest.mark.usefixtures("shared_cache")
@pytest.mark.parametrize("node", ["load", "accelerate"])
def test_an_outside_family_reaches_comfyui(outside_bundle, node, monkeypatch, tmp_path):
    comfy_double.install(monkeypatch, tmp_path)
    monkeypatch.setattr(registry, "_registered", {})
    stock = OutsideInComfyUI()
    if node == "load":  # which needs no package of the family's
        shutil.copytree(outside_bundle, tmp_path / "halovae/outside")
        (vae,) = comfyui.NODE_CLASS_MAPPINGS["HalovaeLoadBundle"]().load("outside", backend="torch")
    else:
        halovae.register(Outside)
        (vae,) = comfyui.NODE_CLASS_MAPPINGS["HalovaeAccelerateVAE"]().accelerate(stock, backend="torch")
    colours = noise(5, 8, 12, 3).sigmoid()
    latents = stock.encode(colours)
    assert vae is not stock and error(vae.encode(colours), latents) < 1e-4
    assert error(vae.decode(latents), stock.decode(latents)) < 1e-4
    assert error(vae.decode(latents.flatten(1, 2)), stock.decode(latents)) < 1e-4


def test_comfyui_gives_a_timestep_and_noise_to_a_family_that_states_no_hosts(monkeypatch, tmp_path):
    comfy_double.install(monkeypatch, tmp_path)
    model = from_checkpoint(read_checkpoint(checkpoint("ltx0.9.5", tmp_path / "source")), None, None)
    model.traits = msgspec.structs.replace(model.traits, hosts=Hosts())
    halovae.export(model, tmp_path / "halovae/timed", dtype="float32", parts=["decoder"])
    (vae,) = comfyui.NODE_CLASS_MAPPINGS["HalovaeLoadBundle"]().load("timed", backend="torch")
    latents = noise(1, model.traits.latent_channels, 2, 2, 3)
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    pixels = model.run("decoder", 0.975 * latents + 0.025, timestep=0.05)
    assert error(vae.decode(latents), (pixels.movedim(1, -1).clamp(-1, 1) + 1) / 2) < 1e-4


def test_an_outside_family_reaches_diffusers(outside_bundle):
    drop_in, pixels = halovae.as_diffusers(quick_vae(outside_bundle)), noise(1, 3, 5, 8, 12)
    assert isinstance(drop_in, diffusers.AutoencoderKLWan) and drop_in.config.scaling_factor == SCALE
    posterior = drop_in.encode(pixels).latent_dist
    assert error(posterior.parameters, MODEL.encode(pixels)) < 1e-4
    assert error(drop_in.decode(posterior.mean).sample, MODEL.decode(posterior.mean)) < 1e-4


def test_an_outside_family_reaches_seedvr(outside_bundle):
    drop_in, pixels = halovae.as_seedvr(quick_vae(outside_bundle)), noise(1, 3, 3, 8, 12)
    assert error(drop_in.encode(drop_in.preprocess(pixels)).posterior.moments, MODEL.encode(pixels)) < 1e-4
    with pytest.raises(InputError, match=r"2n \+ 1 frames, found 2"):
        drop_in.preprocess(pixels[:, :, :2])


def test_the_guides_host(outside_bundle):
    (example,) = re.findall(r"```py\n(.*?)```", (PACKAGE.parent / "docs/adding-a-host.md").read_text(), re.DOTALL)
    names, pixels = {}, noise(1, 3, 6, 8, 12)
    exec(example, names)
    vae = names["as_frames_first"](quick_vae(outside_bundle))
    mean = MODEL.encode(pixels[:, :, :5])[:, :2]  # the last frame fills no latent frame
    assert error(vae.compress(pixels.transpose(1, 2)), mean.transpose(1, 2)) < 1e-4
    assert error(vae.expand(mean.transpose(1, 2)), MODEL.decode(mean).transpose(1, 2)) < 1e-4


# The models that could be exported before manifests had the record.
EARLY_MODELS = [
    *("wan2.1", "qwen-image", "wan2.2", "qwen-image2.1", "sdxl", "flux1", "flux2", "h3"),
    *("ltx2.0", "ltx2.3", "ltx0.9.5", "hunyuan1.5", "taesd", "taew2_2"),
]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [*((name, {}) for name in EARLY_MODELS), ("seedvr2", {"groups": 4}), ("taesd", {"vae_scale": 1})],
    ids=str,
)
def test_a_manifest_without_the_record_gets_its_familys(name, overrides, tmp_path):
    source = read_checkpoint(TINY if name == "seedvr2" else checkpoint(name, tmp_path / name))
    model = from_checkpoint(source, None, overrides)
    traits = msgspec.to_builtins(model.traits)
    del traits["hosts"]
    config = {**source.config, **msgspec.to_builtins(model.config)}
    migrate_manifest({"format": 3, "family": model.family, "config": config, "traits": traits})
    assert msgspec.convert(traits["hosts"], Hosts) == model.traits.hosts != Hosts()


SEEDVR2 = Hosts(comfy_normalises=True, comfy_folds_time=True, seedvr=True)
H3 = Hosts(diffusers_class="AutoencoderKLMiniMaxH3", comfy_normalises=True, comfy_stills_differ=True)
HUNYUAN = Hosts(diffusers_class="AutoencoderKLHunyuanVideo15", comfy_lacks_causal_mask=True)


@pytest.mark.parametrize(
    ("archive", "folder", "hosts"),
    [
        ("format1/bundle", ".", SEEDVR2),
        ("format1/h3_bundle", ".", H3),
        ("format2/bundles", "seedvr2", SEEDVR2),
        ("format2/bundles", "hunyuan", HUNYUAN),
    ],
)
def test_stored_bundles_get_the_record(archive, folder, hosts, tmp_path):
    shutil.unpack_archive(DATA / f"{archive}.tar.xz", tmp_path, filter="data")
    assert Bundle(tmp_path / folder).manifest.traits.hosts == hosts


def test_a_stored_bundle_keeps_its_drop_in(tmp_path):
    shutil.unpack_archive(DATA / "format2/bundles.tar.xz", tmp_path, filter="data")
    known = load_file(DATA / "format2/expected.safetensors")
    with halovae.load(tmp_path / "ltx", backend="torch", device="cpu") as vae:
        drop_in = halovae.as_diffusers(vae)
        assert vae.info.traits.hosts.comfy_normalises and isinstance(drop_in.latents_std, torch.Tensor)
        assert error(drop_in.decode(known["ltx.latents"], temb=None).sample, known["ltx.decoded"]) < 1e-4


def test_only_the_families_and_the_migration_hold_a_familys_name():
    names, found = set(families()), set()
    for path in PACKAGE.rglob("*.py"):
        texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        if path.is_relative_to(PACKAGE / "cli"):
            texts.discard("seedvr2")  # the bundle in the examples of --help
        if path == PACKAGE / "io/datasets/architectures.py":
            texts.discard("wan")  # musubi-tuner's name for its model, which ends its files' names
        if texts & names and not path.is_relative_to(PACKAGE / "models/families"):
            found.add(path.relative_to(PACKAGE).as_posix())
    assert found == {"bundle/migrate.py"}
