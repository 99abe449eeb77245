"""Says what a checkpoint is that no family recognises."""

import re

from halovae.models.checkpoints.checkpoint import Checkpoint, listed

# Well-known VAEs that have no family, each with a part of a key that only its files have.
_MARKS = {
    "the VAE of CogVideoX": r"norm1\.conv_y\.",
    "the VAE of Mochi": r"blocks\.\d+\.blocks\.\d+\.stack\.|decoder\.block_out\.resnets\.",
    "the VAE of Cosmos 1": r"unpatcher3d\.wavelets|decoder\.conv_in\.conv_s\.",
    "a DC-AE, as Sana has": r"\.op_list\.\d+\.|\.to_qkv_multiscale\.",
    "the diffusion decoder of LTX-2.5": r"decoder\.conv_in_x_t\.",
    "the VAE of Stable Video Diffusion": r"\.time_mixer\.mix_factor|decoder\.mid\.block_1\.mix_factor",
    "the VAE of HunyuanVideo 1.0": r"^(vae\.)?decoder\.mid(_block\.resnets\.0|\.block_1)\.conv1\.conv\.weight",
}
_AUTOENCODER_CLASS = re.compile(r"Autoencoder|VAE|VQ")


def describe_unknown(checkpoint: Checkpoint) -> str:
    """Returns the start of the message that refuses it."""
    name = _name_of(checkpoint)
    if name is not None:
        return f"{checkpoint.name} is not a supported VAE: it looks like {name}"
    roots = {key.removeprefix(checkpoint.main_prefix).partition(".")[0] for key in checkpoint.tensors}
    content = f"its keys start with {listed(roots)}" if roots else "it holds no tensors"
    return f"{checkpoint.name} is not a supported VAE, nor does it contain one ({content})"


def _name_of(checkpoint: Checkpoint) -> str | None:
    class_name = checkpoint.config.get("_class_name")
    if isinstance(class_name, str) and _AUTOENCODER_CLASS.search(class_name):
        return f"diffusers' {class_name}"
    for name, mark in _MARKS.items():
        if any(re.search(mark, key) for key in checkpoint.tensors):
            return name
    return None
