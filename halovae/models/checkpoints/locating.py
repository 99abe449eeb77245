"""Finds the VAE among a checkpoint's keys, under any prefix and beside any other models, or says what they are."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import Checkpoint, listed

log = logging.getLogger("halovae")

# What torch.compile, FSDP, activation checkpointing and DDP add to a key, wherever the module that they wrap lies.
# A `module.` at the very start stays, because it may tell one VAE from another.
_WRAPPER_NAMES = (
    (r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
    (r"(?<=\.)module\.", ""),
    (r"(?<![^.])taesd_(?=(en|de)coder\.)", ""),  # ComfyUI's names for the parts of a tiny autoencoder
)
_PART_NAME = re.compile(r"(?<![^.])(encoder|decoder)\.")
# The tiny autoencoders only number their layers, and their decoders start with one that has no weights.
_LAYERS_OF_ONE_PART = {
    "encoder": re.compile(r"(?<![^.])((down|down_blocks|downsamples)\.0\.|layers\.\d+\.layers\.0\.)|^0\.weight$"),
    "decoder": re.compile(
        r"(?<![^.])((up|up_blocks|upsamples)\.0\.|blocks\.0\.1\.stack\.|register_tokens$)|^1\.weight$"
    ),
}
_BESIDE_THE_PARTS = re.compile(r"(quant_conv|post_quant_conv|conv2|bn)\.")  # conv2 is Wan's post_quant_conv
# A pipeline may encode its conditions with an autoencoder, which is not the VAE of its latents.
_CONDITIONERS = re.compile(r"(?<![^.])(conditioner|cond_stage_model|low_scale_model)\.")
_PIPELINE_PREFIXES = ("first_stage_model.", "vae.", "module.")  # of the VAE that a pipeline itself uses
_TRAINING_ONLY = r"(loss|model_ema|discriminator|lpips|perceptual_loss)\.|(logvar|step|global_step|epoch)$"

# The config key that each such tensor stands for.
_CONSTANTS = {
    "latents_mean": "latents_mean",
    "latents_std": "latents_std",
    "latent_mean": "latents_mean",
    "latent_std": "latents_std",
    "edm_mean": "latents_mean",
    "edm_std": "latents_std",
    "mean": "latents_mean",
    "std": "latents_std",
    "pixel_mean": "pixel_mean",
    "pixel_std": "pixel_std",
    "scaling_factor": "scaling_factor",
    "scale_factor": "scaling_factor",
    "shift_factor": "shift_factor",
    "vae_scale": "vae_scale",
    "vae_shift": "vae_shift",
}
_MOST_PIXEL_CHANNELS = 4


def locate_vae(checkpoint: Checkpoint, is_vae: Callable[[Checkpoint], bool]) -> Checkpoint | None:
    """Returns the one VAE of a checkpoint, if it has any, without the prefix of its keys."""
    checkpoint = checkpoint.renamed(_WRAPPER_NAMES)
    for candidates in (_with_named_parts, _with_bare_keys, _with_any_keys):
        found = {
            prefix: candidate
            for prefix, candidate in candidates(checkpoint).items()
            if not _CONDITIONERS.search(prefix) and is_vae(candidate)
        }
        if found:
            return found[_only_prefix(found, checkpoint)]
    return None


def _prefixes(checkpoint: Checkpoint, name: re.Pattern[str]) -> set[str]:
    """Returns all that comes before `name` in any key."""
    return {key[: match.start()] for key in checkpoint.tensors for match in name.finditer(key)}


def _with_named_parts(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """Returns each module that has a child named `encoder` or `decoder`, by its prefix."""
    return {prefix: _under(checkpoint, prefix) for prefix in sorted(_prefixes(checkpoint, _PART_NAME))}


def _with_bare_keys(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """Returns each module that is itself an encoder or a decoder, by its prefix."""
    encoders = _prefixes(checkpoint, _LAYERS_OF_ONE_PART["encoder"])
    decoders = _prefixes(checkpoint, _LAYERS_OF_ONE_PART["decoder"])
    candidates = {}
    for prefix in sorted(encoders ^ decoders):  # a U-Net is in both
        if _PART_NAME.search(prefix):  # one half of an autoencoder that no family has recognised
            continue
        part = "encoder" if prefix in encoders else "decoder"
        bare = _under(checkpoint, prefix)
        candidates[prefix] = bare.renamed([(rf"^(?!{_BESIDE_THE_PARTS.pattern})", f"{part}.")])
    return candidates


def _with_any_keys(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """Returns the whole, and each outermost module, for a family whose keys are like none of halovae's own."""
    outermost = {key.partition(".")[0] + "." for key in checkpoint.tensors if key.count(".") > 1}
    prefixes = {"", checkpoint.main_prefix, *outermost, *(checkpoint.main_prefix + name for name in _PIPELINE_PREFIXES)}
    candidates = {prefix: _under(checkpoint, prefix) for prefix in sorted(prefixes)}
    return {prefix: candidate for prefix, candidate in candidates.items() if candidate.tensors}


def _under(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    """Returns the weights under a prefix, with the constants that they or the wrappers around them hold as tensors."""
    tensors = {}
    constants = {}
    for key in sorted(checkpoint.tensors, key=len):  # so that an inner module's constant replaces a wrapper's
        tensor = checkpoint.tensors[key]
        name = key.rpartition(".")[2]
        owner = key.removesuffix(name)
        if prefix.startswith(owner) and _is_constant(name, tensor):
            constants[_CONSTANTS[name]] = _config_value(name, tensor)
        elif key.startswith(prefix):
            tensors[key.removeprefix(prefix)] = tensor
    neighbours = frozenset(key for key in checkpoint.tensors if not key.startswith(prefix))
    return replace(checkpoint, tensors=tensors, constants=constants, neighbours=neighbours).without(_TRAINING_ONLY)


def _is_constant(name: str, tensor: Tensor) -> bool:
    if name in ("mean", "std"):  # a few values under so plain a name could be the pixels' just as well
        return tensor.numel() > _MOST_PIXEL_CHANNELS
    return name in _CONSTANTS


def _config_value(name: str, tensor: Tensor) -> Any:
    values = tensor.double().flatten().tolist()
    is_number = name.endswith(("_factor", "_scale", "_shift")) and len(values) == 1
    return values[0] if is_number else values


def _only_prefix(found: dict[str, Checkpoint], checkpoint: Checkpoint) -> str:
    """Returns the prefix of the VAE to load. Copies count as one, and a trainer's or a pipeline's own VAE wins."""
    current = [prefix for prefix in found if prefix.startswith(checkpoint.main_prefix)]
    own = [checkpoint.main_prefix + name for name in _PIPELINE_PREFIXES if checkpoint.main_prefix + name in found]
    chosen, *rivals = own[:1] or current or list(found)
    different = [prefix for prefix in found if prefix != chosen and not _same_weights(found[prefix], found[chosen])]
    if any(prefix in rivals for prefix in different):
        prefixes = listed([repr(prefix) for prefix in (chosen, *different)])
        raise CheckpointError(
            f"{checkpoint.name} holds different VAEs, under the prefixes {prefixes}; save the one that you want alone"
        )
    if different:
        log.warning("%s holds several VAEs; the one under %r is used, not %r", checkpoint.name, chosen, different[0])
    return chosen


def _same_weights(first: Checkpoint, second: Checkpoint) -> bool:
    if first.tensors.keys() != second.tensors.keys():
        return False
    return all(torch.equal(tensor.float(), second.tensors[key].float()) for key, tensor in first.tensors.items())


# Well-known VAEs that have no family, each with a part of a key that only its files have.
_MARKS = {
    "the VAE of Cosmos 1": r"unpatcher3d\.wavelets|decoder\.conv_in\.conv_s\.",
    "a DC-AE, as Sana has": r"\.op_list\.\d+\.|\.to_qkv_multiscale\.",
    "the diffusion decoder of LTX-2.5": r"decoder\.conv_in_x_t\.",
    "the VAE of Stable Video Diffusion": r"\.time_mixer\.mix_factor|decoder\.mid\.block_1\.mix_factor",
}
_AUTOENCODER_CLASS = re.compile(r"Autoencoder|VAE|VQ")


def describe_unknown(checkpoint: Checkpoint) -> str:
    """Returns the start of the message that refuses a checkpoint which no family recognises."""
    class_name = checkpoint.config.get("_class_name")
    if isinstance(class_name, str) and _AUTOENCODER_CLASS.search(class_name):
        return f"{checkpoint.name} is not a supported VAE: it looks like diffusers' {class_name}"
    for name, mark in _MARKS.items():
        if any(re.search(mark, key) for key in checkpoint.tensors):
            return f"{checkpoint.name} is not a supported VAE: it looks like {name}"
    roots = {key.removeprefix(checkpoint.main_prefix).partition(".")[0] for key in checkpoint.tensors}
    content = f"its keys start with {listed(roots)}" if roots else "it holds no tensors"
    return f"{checkpoint.name} is not a supported VAE, nor does it contain one ({content})"
