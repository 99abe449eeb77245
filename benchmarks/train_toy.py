"""Train the demo's toy SeedVR2 on generated shapes. It learns to reconstruct them, and is good for nothing else."""

import argparse
import math
import time
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from halovae._util.files import output_file
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.models.families.seedvr2 import SeedVR2, SeedVR2Config
from halovae.models.nn.blocks import Resnet
from halovae.models.nn.layers import FrameAttention, ShuffleUp
from halovae.runtime.tensors import Posterior

CONFIG = SeedVR2Config(channels=(16, 24, 32, 32), groups=4, latent_channels=16)
WARMUP_STEPS = 50
KL_WEIGHT = 1e-5


@torch.no_grad()
def start_as_resampler(model: SeedVR2) -> SeedVR2:
    """Sets weights that train sooner: blocks that do nothing, upsamplers that repeat pixels, a narrow posterior."""
    for layer in model.modules():
        if isinstance(layer, Resnet):
            layer.conv2.weight.zero_()
        elif isinstance(layer, FrameAttention):
            layer.get_parameter("to_out.0.weight").zero_()
        elif isinstance(layer, ShuffleUp):
            identity = torch.eye(len(layer.conv.weight))
            copies = 4 * layer.rate  # a pixel becomes 2x2 pixels in each of `rate` frames
            layer.upscale_conv.weight.mul_(0.2)
            layer.upscale_conv.weight[:, :, 0, 0, 0] += identity.repeat(copies, 1)
            layer.conv.weight.mul_(0.2)
            layer.conv.weight[:, :, -1, 1, 1] += identity  # the centre of the newest frame
    model.get_parameter("encoder.conv_out.bias")[CONFIG.latent_channels :] = -10  # the log-variance
    return model


def learning_rate(peak: float, step: int, fraction_done: float) -> float:
    """Returns a rate that warms up linearly, and falls to zero along a cosine."""
    warmup = min(step / WARMUP_STEPS, 1)
    return peak * warmup * (1 + math.cos(math.pi * fraction_done)) / 2


def kl_divergence(posterior: Posterior) -> Tensor:
    """Returns the mean divergence from a standard normal distribution."""
    return (posterior.mean.square() + posterior.logvar.exp() - posterior.logvar - 1).mean() / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--out", type=Path, default=TOY)
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--rate", type=float, default=1.5e-3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    generator = torch.Generator(args.device).manual_seed(0)
    model = start_as_resampler(SeedVR2(CONFIG)).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    started = time.monotonic()
    step = 0
    while (fraction_done := (time.monotonic() - started) / args.seconds) < 1:
        step += 1
        optimizer.param_groups[0]["lr"] = learning_rate(args.rate, step, fraction_done)
        clips = scenes(count=12, frames=9, size=(64, 64), generator=generator)
        posterior = Posterior(model.encode(clips))
        divergence = kl_divergence(posterior)
        error = (model.decode(posterior.sample(generator)) - clips).abs().mean()
        optimizer.zero_grad()
        (error + KL_WEIGHT * divergence).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 250 == 0:
            print(f"step {step}: mean absolute error {error.item():.4f}", flush=True)

    tensors = {name: tensor.to("cpu", torch.float16) for name, tensor in model.state_dict().items()}
    with output_file(args.out) as partial:
        save_file(tensors, partial, {"config": msgspec.json.encode(CONFIG).decode()})


if __name__ == "__main__":
    main()
