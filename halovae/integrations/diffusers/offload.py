"""Lets `accelerate` replace the VAE of a pipeline that is already offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin

from halovae.errors import InputError


def execution_device(vae: ModelMixin) -> torch.device:
    """Returns the device that a VAE runs on. With CPU offload, that is not where its weights are."""
    for module in vae.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return vae.device


def check_hooks(vae: ModelMixin) -> None:
    """Refuses diffusers' own hooks, which move or cast each layer's weights as it runs."""
    for module in vae.modules():
        if getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
            raise InputError("this VAE has group offload or layerwise casting; call `accelerate` before you enable it")


@contextmanager
def offload_carried_over(pipe: Any, original: ModelMixin) -> Iterator[None]:
    """Within the block, the original has its weights and no hooks. After it, `pipe.vae` is offloaded as that was."""
    if not hasattr(original, "_hf_hook"):
        yield
        return
    from accelerate import cpu_offload, hooks  # Hugging Face's optional package, which has set the hook

    device = execution_device(original)
    is_sequential = original.device.type == "meta"
    hooks.remove_hook_from_module(original, recurse=True)
    try:
        yield
    finally:
        if is_sequential:
            cpu_offload(pipe.vae, device)
        elif hasattr(pipe, "maybe_free_model_hooks"):
            pipe.maybe_free_model_hooks()  # enables model offload again, if it was on
