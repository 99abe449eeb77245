"""Lets `accelerate` replace a VAE that is offloaded, by the hooks of diffusers or of Hugging Face's accelerate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin
from torch import nn

from halovae._util.overrides import attribute_set


def execution_device(vae: ModelMixin) -> torch.device:
    """Returns the device that a VAE runs on. With CPU offload, that is not where its weights are."""
    for module in vae.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return vae.device  # which knows of group offload


def offloaded_groups(vae: nn.Module) -> set[Any]:
    """Returns the groups of layers of diffusers' group offload."""
    hooks = [hook for module in vae.modules() for hook in _diffusers_hooks(module)]
    return {hook.group for hook in hooks if hasattr(hook, "group")}


def is_loaded_layer_by_layer(vae: nn.Module) -> bool:
    """Returns whether sequential offload or a device map keeps weights elsewhere, and leaves them empty here."""
    return any(weight.is_meta for weight in vae.parameters())


def can_be_moved(vae: nn.Module) -> bool:
    on_one_device = len({weight.device for weight in vae.parameters()}) == 1
    return on_one_device and not is_loaded_layer_by_layer(vae) and not offloaded_groups(vae)


@contextmanager
def without_offload(vae: ModelMixin) -> Iterator[None]:
    """Within the block, a VAE has all its weights, and no hook moves or casts them. After it, all is as before."""
    with ExitStack() as undo:
        for group in offloaded_groups(vae):
            if group.offload_to_disk_path is not None:  # its tensors hold no values until then
                group.onload_()
                undo.callback(group.offload_)
                if group.stream is not None:
                    group.stream.synchronize()
        for module in vae.modules():
            hooks = _diffusers_hooks(module)
            if hasattr(module, "_hf_hook"):
                _fetch_weights(module, undo)
                undo.enter_context(attribute_set(module, "forward", module._old_forward))
            elif hooks:
                innermost = hooks[0].fn_ref
                undo.enter_context(attribute_set(module, "forward", innermost.original_forward or innermost.forward))
        yield


def _diffusers_hooks(module: nn.Module) -> list[Any]:
    """Returns them in the order in which they were added."""
    return list(getattr(getattr(module, "_diffusers_hook", None), "hooks", {}).values())


def _fetch_weights(module: nn.Module, undo: ExitStack) -> None:
    from accelerate.utils import align_module_device, has_offloaded_params  # optional, but it has set the hook

    if has_offloaded_params(module):
        undo.enter_context(align_module_device(module, torch.device("cpu")))


def carry_offload_over(pipe: Any, old: ModelMixin, new: ModelMixin) -> None:
    """Offloads the VAE that has taken the place of `old` in the same way."""
    if is_loaded_layer_by_layer(old) and not is_loaded_layer_by_layer(new):
        from accelerate import cpu_offload  # optional, but it has offloaded `old`

        cpu_offload(new, execution_device(old))
    elif hasattr(old, "_hf_hook") and hasattr(pipe, "maybe_free_model_hooks"):
        pipe.maybe_free_model_hooks()  # enables model offload again, if it was on
