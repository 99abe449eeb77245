"""Reads the installed diffusers for what its pipelines ask of a VAE, and asks the same of the drop-in."""

import ast
import functools
import re
from pathlib import Path

import diffusers
import pytest
from families import CONFIGS, reference
from support import quick_vae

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
