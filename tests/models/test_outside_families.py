"""Families from other packages. test_docs.py installs the guide's example, and runs it."""

import runpy
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from families import load_tensors, reference
from msgspec.structs import replace

import halovae
from halovae.bundle.folder import Bundle
from halovae.errors import CheckpointError, InputError
from halovae.models import load_model, registry
from halovae.nn import Autoencoder, drop_frames

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/sketchvae/sketchvae.py"))
Sketch, CONFIG = EXAMPLE["Sketch"], EXAMPLE["SketchConfig"](width=8, latent_channels=2)
QUICK = {"dtype": "float32", "parts": ["decoder"], "whole": True, "rewrites": []}


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_an_unknown_vae_points_to_the_guide_until_its_family_is_registered(tmp_path):
    model = Sketch(CONFIG).seed()
    with pytest.raises(CheckpointError, match=r"not a supported VAE.*adding-a-family\.md"):
        load_tensors(tmp_path, model.state_dict())
    assert halovae.register(Sketch) is Sketch
    loaded = load_tensors(tmp_path, model.state_dict())
    assert (type(loaded), loaded.config, loaded.fingerprint()) == (Sketch, CONFIG, model.fingerprint())


def test_two_families_that_recognise_one_checkpoint(tmp_path):
    halovae.register(Sketch)
    twin = halovae.register(type("Twin", (Sketch,), {"family": "twin"}))
    with pytest.raises(CheckpointError, match=r"several families \(sketch, twin\).*--family"):
        load_tensors(tmp_path, Sketch(CONFIG).state_dict())
    (path,) = tmp_path.iterdir()
    assert type(load_model(path, family="twin")) is twin


def test_a_bundle_is_the_same_whichever_families_are_installed(tmp_path):
    before = Bundle(halovae.export(reference("flux1"), tmp_path / "before", **QUICK))
    halovae.register(type("Released", (Sketch,), {"released": {"Sketch XL": 2}}))
    after = Bundle(halovae.export(reference("flux1"), tmp_path / "after", **QUICK))
    assert after.id == before.id


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (Sketch(CONFIG), "subclass of halovae.nn.Autoencoder"),
        (type("Nameless", (Autoencoder,), {}), "must set `family`"),
        (type("Path", (Sketch,), {"family": "../up"}), "must set `family`"),
        (type("Bare", (Autoencoder,), {"family": "bare"}), "must define the class method `recognises`"),
        (type("Rival", (Sketch,), {"family": "wan"}), "cannot take the name 'wan'"),
    ],
)
def test_what_cannot_be_registered(family, message):
    with pytest.raises(InputError, match=message):
        halovae.register(family)


def test_a_broken_package_is_named_and_stops_no_other_family(monkeypatch, caplog):
    broken = EntryPoint("broken", "no_such_package:Family", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: [broken])
    registry._register_installed.cache_clear()
    assert load_model(reference("flux1")).family == "autoencoder-kl"
    assert "installed family broken (no_such_package:Family) cannot be used" in caplog.text


def forgets_its_state(model):
    forward = model.encoder.block.forward
    model.encoder.block.forward = lambda x, past: (forward(x)[0], None)


def drops_a_frame_of_every_chunk(model):
    forward = model.decoder.head.forward
    model.decoder.head.forward = lambda x, past: forward(x if past is None else drop_frames(x, 1), past)


def hides_a_step_from_the_tracer(model):
    forward = model.encoder.stem.forward
    model.encoder.stem.forward = lambda x, past: forward(2 * x if isinstance(x, torch.Tensor) else x, past)


def misstates_its_stride(model):
    model.traits = replace(model.traits, stride=4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (forgets_its_state, "encoder: eager chunks against the whole clip is off by"),
        (drops_a_frame_of_every_chunk, "decoder: eager chunks against the whole clip gives the shapes"),
        (hides_a_step_from_the_tracer, "encoder: a bundle against the whole clip is off by"),
        (misstates_its_stride, "by its traits"),
    ],
)
def test_check_family_finds_a_fault(fault, message):
    class Faulty(Sketch):
        def __init__(self, config):
            super().__init__(config)
            fault(self)

    with pytest.raises(CheckpointError, match=message):
        halovae.check_family(Faulty(CONFIG).seed())


@pytest.mark.parametrize("prefix", ["", "generator."])
def test_a_family_whose_keys_are_like_none_of_ours_is_asked_too(tmp_path, prefix):
    class Odd(Sketch):
        family = "odd"

        @classmethod
        def recognises(cls, checkpoint):
            return "synthesis.stem.weight" in checkpoint.tensors

        @classmethod
        def adapt(cls, checkpoint):
            return super().adapt(checkpoint.renamed([("^analysis", "encoder"), ("^synthesis", "decoder")]))

    halovae.register(Odd)
    model = Odd(CONFIG).seed()
    renamed = {
        prefix + key.replace("encoder", "analysis").replace("decoder", "synthesis"): tensor
        for key, tensor in model.state_dict().items()
    }
    assert load_tensors(tmp_path, renamed).fingerprint() == model.fingerprint()
