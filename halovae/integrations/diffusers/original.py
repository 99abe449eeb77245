"""The VAE that `accelerate` has replaced. It is kept for its gradients, and for `restore`."""

from collections.abc import Mapping, Sequence

import torch
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor

from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError
from halovae.integrations.diffusers.offload import without_offload
from halovae.models.source_module import SourceModule


class Original:
    def __init__(self, module: ModelMixin, traits: Traits) -> None:
        self.module, self._source = module, SourceModule(module, traits)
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
        self,
        part: PartName,
        x: Tensor,
        timesteps: Tensor | None,
        placeholder: Tensor,
        upstream: Tensor,
        wanted: Sequence[int],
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
        with without_offload(self.module), torch.enable_grad():
            self._backpropagate(part, leaves[0].to(placeholder.dtype), timesteps, weights, upstream)
        found = [(leaves[place], leaves[place].grad) for place in wanted]
        return [leaf.new_zeros(leaf.shape) if gradient is None else gradient.contiguous() for leaf, gradient in found]

    def _backpropagate(
        self, part: PartName, x: Tensor, timesteps: Tensor | None, weights: Mapping[str, Tensor], upstream: Tensor
    ) -> None:
        def backward(result: Tensor) -> None:
            if result.requires_grad:
                result.backward(upstream.to(result.dtype))

        self._source.call(part, x, timesteps, weights, then=backward)
