"""A gradient through a VAE is the original's, or an error. It never just vanishes."""

import pytest
import torch
from families import narrow, sample
from support import error, noise, quick_vae, slow

import halovae
from halovae.errors import InputError

pytestmark = pytest.mark.usefixtures("shared_cache")

QUICK = {"device": "cpu", "backend": "torch"}


def loss_of(vae, part, x):
    if part == "encoder":
        result = vae.encode(x).latent_dist.parameters
    elif vae.config.get("timestep_conditioning"):
        result = vae.decode(x, torch.full((len(x),), 0.05)).sample
    else:
        result = vae.decode(x).sample
    return (result * noise(*result.shape, seed=1)).square().sum() + 1e-3 * x.sum()


def gradient_of(vae, part, x):
    x = x.clone().requires_grad_()
    loss_of(vae, part, x).backward()
    return x.grad


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", ["flux1", "wan2.1", slow("ltx0.9.5")])
def test_an_inputs_gradient_is_the_originals(name, part):
    x = sample(name, part, 2, 2, 3)
    drop_in, wanted = halovae.accelerate(narrow(name), **QUICK), gradient_of(narrow(name), part, x)
    assert error(gradient_of(drop_in, part, x), wanted) < 1e-4 and error(torch.full_like(x, 1e-3), wanted) > 0.1


@pytest.mark.parametrize("setting", ["compiled", "gradient checkpointing"])
def test_with_other_settings(setting):
    original, z = narrow("flux1"), noise(2, 4, 3, 2)
    if setting == "gradient checkpointing":
        original.enable_gradient_checkpointing()
    drop_in = halovae.accelerate(original, **QUICK)
    if setting == "compiled":
        torch.compiler.reset()
        drop_in.decode = torch.compile(drop_in.decode, fullgraph=True, backend="aot_eager")
    assert error(gradient_of(drop_in, "decoder", z), gradient_of(narrow("flux1"), "decoder", z)) < 1e-4


def test_the_originals_weights_get_theirs_unless_the_drop_in_is_frozen():
    original, twin, z = narrow("flux1").requires_grad_(), narrow("flux1").requires_grad_(), noise(1, 4, 2, 2)
    drop_in = halovae.accelerate(original, **QUICK)
    for vae in (drop_in, twin):
        loss_of(vae, "decoder", z).backward()
    assert error(original.decoder.conv_in.weight.grad, twin.decoder.conv_in.weight.grad) < 1e-4
    assert not drop_in.requires_grad_(False).decode(z).sample.requires_grad


@pytest.mark.parametrize("trained", ["the original", "the drop-in"])
def test_a_vae_that_is_being_trained_does_not_go_on_with_its_old_weights(trained):
    original, z = narrow("flux1").requires_grad_(), noise(1, 4, 2, 2)
    drop_in = halovae.accelerate(original, **QUICK)
    optimiser = torch.optim.AdamW((original if trained == "the original" else drop_in).parameters())
    loss_of(drop_in, "decoder", z).backward()
    optimiser.step()
    with pytest.raises(InputError, match=r"halovae\.restore"):
        drop_in.decode(z)


def test_inference_never_runs_the_original():
    original, calls = narrow("flux1").requires_grad_(), []
    drop_in = halovae.accelerate(original, **QUICK)
    original.decoder.register_forward_hook(lambda *arguments: calls.append(1))
    result = drop_in.decode(noise(1, 4, 2, 2).requires_grad_()).sample
    assert not calls
    result.sum().backward()
    assert calls == [1]


WITHOUT_AN_ORIGINAL = {
    "decode": lambda vae, x: vae.decode(x[:, :, :2, :2, :2]),
    "a still": lambda vae, x: vae.decode(x[:, :, 0, :2, :2]).clamp_(0, 1),
    "encode": lambda vae, x: vae.encode(x[:, :3]).sample(),
    "a stream": lambda vae, x: list(vae.decode_stream([x.detach()[..., :2, :2], x[..., :2, :2]]))[-1],
    "as_diffusers": lambda vae, x: halovae.as_diffusers(vae).decode(x[..., :2, :2]).sample,
    "as_seedvr": lambda vae, x: halovae.as_seedvr(vae).encode(x[:, :3]).latent,
    "compiled": lambda vae, x: torch.compile(halovae.as_seedvr(vae).decode, fullgraph=True, backend="aot_eager")(x)[0],
}


@pytest.mark.parametrize("call", WITHOUT_AN_ORIGINAL)
def test_anywhere_else_backward_raises(bundle, call):
    vae, x = quick_vae(bundle, backend="torch"), noise(1, 4, 5, 8, 8).requires_grad_()
    result = WITHOUT_AN_ORIGINAL[call](vae, x)
    with pytest.raises(InputError, match="a bundle, which has none"):
        (result.sum() + x.sum()).backward()
    with torch.no_grad():
        assert not WITHOUT_AN_ORIGINAL[call](vae, x).requires_grad
