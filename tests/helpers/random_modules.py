"""Composes 2D modules at random, from layers as people write them. Some of those cannot be exported.

Run as `python tests/helpers/random_modules.py FIRST COUNT`, it checks that many seeds.
"""

import os
import random
import sys
import tempfile
from collections import Counter

import einops
import torch
from support import error, set_tiles
from torch import nn
from torch.nn import functional as F

import halovae
from halovae.errors import CheckpointError


class Layer(nn.Module):
    """Calls `function(x, *members)`."""

    def __init__(self, function, *members):
        super().__init__()
        self.function = function
        self.members = nn.ParameterList(members) if members and torch.is_tensor(members[0]) else nn.ModuleList(members)

    def forward(self, x):
        return self.function(x, *self.members)


def pointwise(channels, outputs=None):
    return nn.Conv2d(channels, outputs or channels, 1)


def groups_of(pick, channels):
    return pick([groups for groups in (1, 2, 4, channels) if channels % groups == 0])


# Each takes `pick`, which is random.choice, and the channels. It returns a layer that keeps the channels and the size.


def conv(pick, c):
    side, dilation = pick([1, 3, 3, 5, 7, 9]), pick([1, 1, 2, 3])
    mode = pick(
        ["zeros", "zeros", "replicate", "reflect", "circular"] if dilation * side < 8 else ["zeros", "replicate"]
    )
    options = {"groups": groups_of(pick, c), "bias": pick([True, False]), "padding_mode": mode}
    return nn.Conv2d(c, c, side, padding=dilation * (side // 2), dilation=dilation, **options)


def oblong_conv(pick, c):
    return nn.Conv2d(c, c, pick([(1, 5), (7, 1), (3, 5), (2, 2), (4, 3)]), padding="same", groups=groups_of(pick, c))


def padded_conv(pick, c):
    padding = pick([nn.ZeroPad2d, nn.ReplicationPad2d, nn.ReflectionPad2d, nn.CircularPad2d])
    return nn.Sequential(padding(pick([1, (2, 0, 0, 2), (0, 2, 1, 1)])), nn.Conv2d(c, c, 3))


def activation(pick, c):
    in_place = pick([True, False])
    kinds = [nn.ReLU, nn.SiLU, nn.Mish, nn.ELU, nn.SELU, nn.CELU, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh]
    others = [nn.PReLU(c), nn.PReLU(), nn.GELU(), nn.GELU("tanh"), nn.Tanh(), nn.Sigmoid(), nn.Softplus(2)]
    return pick([*(kind(inplace=in_place) for kind in kinds), *others, nn.LeakyReLU(0.2, in_place), nn.Dropout2d()])


def arithmetic(pick, c):
    return Layer(
        pick(
            [
                lambda x, w: x * torch.sigmoid(x),
                lambda x, w: (
                    F.logsigmoid(F.channel_shuffle(x, 2)) + torch.lerp(x, x.square().log1p(), 0.3) * w.type_as(x)[0]
                ),
                lambda x, w: (1 - x) * w.view(1, -1, 1, 1) / 2 + w[:, None, None].exp(),
                lambda x, w: x.abs().add(0.5).sqrt() - x.clamp(min=-0.3) ** 3 / (1 + x * x),
                lambda x, w: torch.maximum(x, x.flip(1)) + x.clamp(max=0.2).float().sin(),
                lambda x, w: x[:, [*range(1, c), 0]] * w.sum().item(),
                lambda x, w: (
                    x - x.mean(1, keepdim=True) + x.amax(1, keepdim=True) * x.min(dim=1, keepdim=True)[0].tanh()
                ),
                lambda x, w: x.softmax(dim=1) * c + torch.ones(len(x[:, 0].shape) - 2, c, 1, 1),
                lambda x, w: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) + torch.zeros(x.shape),
                lambda x, w: F.glu(torch.cat([x, x.repeat(1, 2, 1, 1)[:, 1 : c + 1]], 1), 1),
                lambda x, w: torch.stack(x.chunk(2, 1), 2).flatten(1, 2) + F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0), value=2),
            ]
        ),
        torch.randn(c),
    )


def written_layer_norm(x, weight, bias):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return weight[:, None, None] * ((x - mean) / torch.sqrt(variance + 1e-2)) + bias[:, None, None]


def global_response_norm(x):
    size = torch.norm(x, p=2, dim=(2, 3), keepdim=True)
    return x * (size / (size.mean(dim=1, keepdim=True) + 1e-6)) + x


def norm(pick, c):
    def on_last_axis(x, layer):
        return layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    return pick(
        [
            nn.GroupNorm(groups_of(pick, c), c, eps=1e-3, affine=pick([True, False])),
            nn.BatchNorm2d(c),
            nn.InstanceNorm2d(c, eps=1e-3, affine=pick([True, False]), track_running_stats=pick([True, False])),
            Layer(on_last_axis, pick([nn.LayerNorm(c, 1e-2), nn.RMSNorm(c, 1e-2), nn.Linear(c, c)])),
            Layer(written_layer_norm, torch.randn(c), torch.randn(c)),
            Layer(lambda x: (x.movedim(1, -1) / (1 + x.var(1)[..., None])).movedim(-1, 1)),
            Layer(lambda x: x * torch.rsqrt((x * x).sum(1, keepdim=True) + 1e-2)),
            Layer(lambda x: F.normalize(x + 3, dim=1)),
            Layer(lambda x: (x - x.mean((2, 3), keepdim=True)) / (x.var((2, 3), keepdim=True) + 1e-2).sqrt()),
            Layer(global_response_norm),
        ]
    )


def over_the_frame(pick, c):
    excite = nn.Sequential(nn.Linear(c, 3), nn.ReLU(inplace=True), nn.Linear(3, c), nn.Sigmoid())

    def with_context(x, project):
        context = F.interpolate(F.adaptive_avg_pool2d(x, 1), x.shape[2:], mode="bilinear")
        return project(torch.cat([x, context], 1))

    return pick(
        [
            Layer(lambda x, gate: x * gate(x), nn.Sequential(nn.AdaptiveAvgPool2d(1), pointwise(c), nn.Sigmoid())),
            Layer(lambda x, gate: x * gate(x.flatten(2).mean(-1))[:, :, None, None].expand_as(x), excite),
            Layer(lambda x: x - x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3]) / 2),
            Layer(lambda x: x + torch.tanh(x.sum((1, 2, 3), keepdim=True) / 1000)),
            Layer(with_context, pointwise(2 * c, c)),
        ]
    )


def attention(pick, c):
    heads = pick([1, 2])

    def by_head(x, layers):
        return [einops.rearrange(layer(x), "b (g d) h w -> b g d (h w)", g=heads) for layer in layers]

    def fused(x, *layers):
        return x + F.scaled_dot_product_attention(*(each.mT for each in by_head(x, layers))).mT.reshape(x.shape)

    def written_out(x, *layers):
        q, k, v = (layer(x).flatten(2) for layer in layers)
        weights = F.softmax(torch.bmm(q[:, :2].permute(0, 2, 1), k[:, :2]) * c**-0.5, dim=2)
        return torch.bmm(v, weights.permute(0, 2, 1)).view_as(x)

    def by_einsum(x, *layers):
        q, k, v = by_head(x, layers)
        weights = (torch.einsum("bgdi,bgdj->bgij", q, k) / 2).softmax(-1)
        return torch.einsum("bgij,bgdj->bgdi", weights, v).reshape(x.shape)

    def linear(x, *layers):
        q, k, v = by_head(x, layers)
        mixed = F.pad(v, (0, 0, 0, 1), value=1) @ k.sigmoid().mT @ q.sigmoid()
        return (mixed[:, :, :-1] / (mixed[:, :, -1:] + 1e-6)).reshape(x.shape)

    def among_channels(x, *layers):
        q, k, v = by_head(x, layers)
        return ((F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).softmax(-1) @ v).reshape(x.shape)

    def torchs_own(x, layer):
        tokens = x.flatten(2).transpose(1, 2)
        return layer(tokens, tokens, tokens, need_weights=False)[0].transpose(1, 2).reshape(x.shape)

    function = pick([fused, written_out, by_einsum, linear, among_channels, torchs_own])
    if function is torchs_own:
        return Layer(function, nn.MultiheadAttention(c, heads, batch_first=True))
    return Layer(function, *(pointwise(c) for _ in range(3)))


def in_place(pick, c):
    def on_some_channels(x, layer):
        x = x.clone()
        x[:, : c // 2] = layer(x[:, : c // 2])
        x[:, -1] *= 2
        return x

    def read_after_it_is_changed(x, layer):
        y = F.relu(x, inplace=True)
        view = x[:, 1:]
        view += 1
        return layer(y) + x

    if pick([True, False]):
        return Layer(on_some_channels, nn.Conv2d(c // 2, c // 2, 5, padding=2))
    return Layer(read_after_it_is_changed, nn.Conv2d(c, c, 3, padding=1))


def residual(pick, c):
    branch = nn.Sequential(pointwise(c), pick(KEEPING)(pick, c), pick(KEEPING)(pick, c))
    return pick(
        [
            Layer(lambda x, branch: x + 0.2 * branch(x), branch),
            Layer(lambda x, branch: x * branch(x).tanh(), branch),
            Layer(lambda x, branch, join: join(torch.cat([x, branch(x)], 1)), branch, conv3(2 * c, c)),
        ]
    )


def conv3(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def smaller(pick, c, by=2):
    mode = pick(["nearest", "bilinear", "bicubic", "area"])
    return pick(
        [
            conv3(c, c, stride=by),
            nn.Conv2d(c, c, by, by),
            nn.Conv2d(c, c, 1, by),
            nn.Conv2d(c, c, by + 2, by, 1, groups=groups_of(pick, c)),
            nn.Conv2d(c, c, 7, by, 3, padding_mode="replicate"),
            nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(c, c, 3, by)),
            nn.Sequential(nn.PixelUnshuffle(by), pointwise(by * by * c, c)),
            pick([nn.AvgPool2d(by), nn.AvgPool2d(3, by, 1), nn.MaxPool2d(by), nn.MaxPool2d(3, by, 1)]),
            Layer(lambda x: x[..., ::by, 1::by] + x[..., 1::by, ::by]),
            Layer(lambda x: F.interpolate(x, (x.shape[2] // by, x.shape[3] // by), mode=mode)),
        ]
    )


def larger(pick, c, by=2):
    mode = pick(["nearest", "nearest-exact", "bilinear", "bicubic"])
    return pick(
        [
            nn.Upsample(scale_factor=by, mode=mode),
            nn.Sequential(nn.Upsample(scale_factor=by), conv3(c, c)),
            nn.Sequential(conv3(c, by * by * c), nn.PixelShuffle(by)),
            nn.ConvTranspose2d(c, c, by, by),
            nn.ConvTranspose2d(c, c, by + 2, by, 1, groups=groups_of(pick, c)),
            nn.ConvTranspose2d(c, c, 3, by, 1, output_padding=by - 1, bias=False),
            nn.ConvTranspose2d(c, c, 3, by, 2, output_padding=by - 1, dilation=2),
            Layer(lambda x: x.repeat_interleave(by, 2).repeat_interleave(by, 3)),
        ]
    )


def hourglass(pick, c):
    path = nn.Sequential(smaller(pick, c), pick(KEEPING)(pick, c), larger(pick, c))
    return Layer(lambda x, path: x + path(x), path)


def unsupported(pick, c):
    return pick(
        [
            nn.Conv2d(c, c, 3),
            nn.ConvTranspose2d(c, c, 3),
            nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)),
            nn.AdaptiveAvgPool2d(6),
            nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            nn.BatchNorm2d(c, track_running_stats=False),
            nn.Softmax(dim=2),
            nn.ConstantPad2d(1, 0.5),
            Layer(lambda x: x.flip(2)),
            Layer(lambda x: x.roll(1, 3)),
            Layer(lambda x: x.cumsum(2)),
            Layer(lambda x: x.transpose(2, 3).reshape(x.shape)),
            Layer(lambda x: x - x.mean(0)),
            Layer(lambda x: x - x.mean(3, keepdim=True)),
            Layer(lambda x: x - x.amax((2, 3), keepdim=True)),
            Layer(lambda x: x + torch.randn_like(x)),
            Layer(lambda x: x + torch.linspace(0, 1, x.shape[2])[:, None]),
            Layer(lambda x: x / x.shape[2]),
            Layer(lambda x: x * 2 if x.sum() > 0 else x),
            Layer(lambda x: x * 2 if x.shape[2] > 2000 else x * 3),
            Layer(lambda x: x * 2 if x.shape[3] < 20 else x * 3),
            Layer(lambda x: x * 2 if x.shape[0] > 4 else x * 3),
            Layer(lambda x: torch.cat([x[:, :, 1:], x[:, :, :1]], 2)),
            Layer(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2, x.shape[2:])),
            Layer(lambda x: x.round() + x.int()),
        ]
    )


KEEPING = [
    conv,
    conv,
    oblong_conv,
    padded_conv,
    activation,
    activation,
    arithmetic,
    norm,
    over_the_frame,
    attention,
    in_place,
]


def random_module(seed):
    """Returns a module, the name of its one layer that cannot be exported if it has one, and an input."""
    generator = random.Random(seed)
    pick = generator.choice
    torch.manual_seed(seed)
    c = pick([4, 6, 8])
    layers = [
        pick([*KEEPING, residual, residual, hourglass, hourglass])(pick, c) for _ in range(generator.randint(1, 4))
    ]
    if generator.random() < 0.5:
        layers.insert(generator.randint(0, len(layers)), pick([smaller, larger])(pick, c, pick([2, 2, 3])))
    layers.insert(0, pick([pointwise, conv3])(3, c))
    name = None
    if generator.random() < 0.2:
        place, layer = generator.randint(1, len(layers)), unsupported(pick, c)
        if layer(torch.ones(2, c, 12, 12)).shape[2:] != (12, 12):  # the layers after it might not take its result
            place = len(layers)
        name = str(place)
        layers.insert(place, layer)
    module = nn.Sequential(*layers).eval().requires_grad_(False)
    for key, tensor in module.state_dict().items():
        if tensor.ndim == 1:  # so that no norm is left at its ones and zeros
            tensor.copy_(torch.rand_like(tensor) + (0.5 if key.endswith(("weight", "var")) else -0.5))
    return module, name, torch.randn(2, 3, 24, 12)


def check(seed, **options):
    """Returns "matches" or "refused", or fails. Only the layer that was made to be refused may be."""
    module, unsupported_layer, x = random_module(seed)
    try:
        compiled = halovae.compile(module, x[:1], device="cpu", **options)
    except CheckpointError as refusal:
        assert unsupported_layer is not None, refusal
        assert str(refusal).startswith(
            (f"cannot export {unsupported_layer} (", f"cannot export {unsupported_layer}.")
        ), refusal
        return "refused"
    with compiled.vae:
        assert unsupported_layer is None
        other = torch.randn(1, 3, 7 * compiled.multiple * (1 + 3 // compiled.multiple), 8 * compiled.multiple)
        for tiles in (1, 3):
            set_tiles(compiled.vae, tiles)
            for each in (x, other):
                result, expected = compiled(each), module(each.clone())
                assert torch.equal(result, expected) or error(result, expected) < 1e-4  # a ReLU may leave only zeros
    return "matches"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for seed in range(first, first + count):
            try:
                outcomes[check(seed)] += 1
            except Exception as failure:
                outcomes["failed"] += 1
                print(f"seed {seed}: {failure!r}", flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["failed"]))
