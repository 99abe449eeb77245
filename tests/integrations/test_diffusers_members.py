"""Reads the installed diffusers for what its pipelines ask of a VAE, and asks the same of the drop-in."""

import ast
import functools
import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
from families import CONFIGS, reference, sample
from support import error, quick_vae

import halovae

PACKAGE = Path(diffusers.__file__).parent
THE_VAE = re.compile(r"(\w+\.)*vae")

pytestmark = pytest.mark.filterwarnings("ignore:Accessing config attribute")


def members_used(source):
    """Yields each chain of members after a VAE, such as "vae.decoder.mid_block.attentions[0]", and all its starts."""
    for node in ast.walk(ast.parse(source)):
        is_asked_for = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr")
        if is_asked_for and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
            node = ast.Attribute(node.args[0], node.args[1].value)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            continue
        owner = node
        while isinstance(owner, ast.Attribute) or isinstance(getattr(owner, "slice", None), ast.Constant):
            owner = owner.value
            if isinstance(owner, ast.Attribute | ast.Name) and THE_VAE.fullmatch(ast.unparse(owner)):
                yield "vae" + ast.unparse(node).removeprefix(ast.unparse(owner))
                break


@functools.cache
def members_of_all_pipelines():
    paths = [*PACKAGE.glob("pipelines/**/*.py"), *PACKAGE.glob("modular_pipelines/**/*.py")]
    sources = [source for source in map(Path.read_text, paths) if re.search(r"\bvae[.,]", source)]
    return {member for source in sources for member in members_used(source)}


def has(vae, member):
    try:
        return eval(member, {"vae": vae}) is not None
    except (AttributeError, LookupError, TypeError):
        return False


def test_the_reader_finds_members():
    source = "self.vae.a[0].b(x); getattr(components.vae.config, 'c', 1); self.audio_vae.d; vae.config['e']"
    found = {"vae.a", "vae.a[0]", "vae.a[0].b", "vae.config", "vae.config.c", "vae.config['e']"}
    assert set(members_used(source)) == found
    assert {"vae._encode", "vae.decoder.mid_block.attentions[0].processor"} <= members_of_all_pipelines()


@pytest.mark.parametrize("name", CONFIGS)
def test_the_drop_in_has_every_member_that_the_original_has(family_bundle, name):
    """Members of other families' VAEs drop out, since the original lacks them too."""
    original, drop_in = reference(name), halovae.as_diffusers(quick_vae(family_bundle(name), tiles=2))
    needed = sorted(member for member in members_of_all_pipelines() if has(original, member))
    assert len(needed) > 10
    assert [member for member in needed if not has(drop_in, member)] == []

    def plain(value):
        return list(value) if isinstance(value, tuple) else value

    for member in needed:
        theirs, ours = (eval(member, {"vae": vae}) for vae in (original, drop_in))
        if isinstance(theirs, int | float | list | tuple):
            assert plain(ours) == plain(theirs), member


@pytest.mark.parametrize("name", CONFIGS)
def test_the_drop_in_takes_every_call_that_the_originals_class_takes(family_bundle, name):
    original, drop_in = reference(name), halovae.as_diffusers(quick_vae(family_bundle(name), tiles=2))
    own_classes = [kind for kind in type(drop_in).__mro__[1:] if kind.__module__.startswith("halovae.")]
    replaced = {method for kind in own_classes for method, value in vars(kind).items() if inspect.isfunction(value)}
    compared = [method for method in replaced - {"__init__", "_apply"} if hasattr(type(original), method)]
    assert {"encode", "decode"} <= set(compared)
    for method in compared:
        theirs, ours = (
            list(inspect.signature(getattr(vae, method)).parameters.values()) for vae in (original, drop_in)
        )
        if [parameter.name for parameter in ours] != ["args", "kwargs"]:
            assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs], method


@pytest.mark.parametrize("name", CONFIGS)
def test_calling_the_module_is_the_originals_round_trip(family_bundle, name):
    original, drop_in = reference(name), halovae.as_diffusers(quick_vae(family_bundle(name), tiles=2))
    x = sample(name, "encoder", 7 if name == "h3" else 2, 2, 2)
    x = x[:, :, None] if original.config.get("z_dim") and x.ndim == 4 else x
    timestep = [torch.full((1,), 0.05)] if original.config.get("timestep_conditioning") else []
    assert error(drop_in(x, *timestep).sample, original(x, *timestep).sample) < 1e-3
