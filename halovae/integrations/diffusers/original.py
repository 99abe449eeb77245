"""The VAE that `accelerate` replaces, which is kept for its gradients and for `restore`.

It may be offloaded, by the hooks of diffusers or of Hugging Face's accelerate.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn

from halovae._util.overrides import attribute_set
from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.models.source_module import SourceModule


class Original:
    def __init__(self, module: ModelMixin, source: SourceModule) -> None:
        self.module, self._source = module, source
        self._named = {name: weight for name, weight in module.named_parameters() if not weight.is_meta}
        self.weights: list[Tensor] = list(self._named.values())
        # torch counts the changes that are made to a tensor in place, as an optimiser's are.
        self._versions = {weight: weight._version for weight in self.weights if not weight.is_inference()}

    def check_unchanged(self) -> None:
        if any(weight._version != version for weight, version in self._versions.items()):
            raise InputError(
                "this VAE's weights have been changed, as by an optimiser, and halovae runs those that it exported; "
                "to train the VAE, call `halovae.restore(pipe)` first"
            )

    def gradients(
        self, part: PartName, x: Tensor, numbers: list[Tensor], placeholder: Tensor, upstream: Tensor, wanted: list[int]
    ) -> list[Tensor]:
        """Runs the part again where `x` is, in the type of the drop-in's `placeholder`, and then backwards.

        `wanted` has places in (x, placeholder, *weights). The placeholder gets zeros, so that an optimiser which takes
        it for the VAE's weights changes it, and is found out.
        """
        if placeholder.requires_grad:
            self._versions.setdefault(placeholder, placeholder._version)
        sources = [x, placeholder, *self.weights]
        leaves = [source.detach().requires_grad_(place in wanted) for place, source in enumerate(sources)]
        weights = dict(zip(self._named, leaves[2:], strict=True))

        def backward(result: Tensor) -> None:
            if result.requires_grad:
                result.backward(upstream.to(result.dtype))

        with without_offload(self.module), torch.enable_grad():
            self._source.call(part, leaves[0].to(placeholder.dtype), numbers, weights, then=backward)
        found = [(leaves[place], leaves[place].grad) for place in wanted]
        return [leaf.new_zeros(leaf.shape) if gradient is None else gradient.contiguous() for leaf, gradient in found]


def execution_device(vae: ModelMixin) -> torch.device:
    """Returns the device that a VAE runs on. With CPU offload, that is not where its weights are."""
    for module in vae.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return vae.device if isinstance(vae, ModelMixin) else first_weight(vae).device  # that knows of group offload


def first_weight(vae: nn.Module) -> Tensor:
    """Returns what shows the device and the type of a module that is not diffusers'."""
    return next(vae.parameters(), torch.empty(0))


def config_of(vae: nn.Module) -> Mapping[str, Any]:
    config = getattr(vae, "config", None)
    return config if isinstance(config, Mapping) else {}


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
