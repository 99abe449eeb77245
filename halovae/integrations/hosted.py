"""A loaded VAE as hosts such as diffusers, SeedVR and ComfyUI call it."""

import uuid
import weakref
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from halovae._util.arguments import check_type
from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.runtime.pushing import PushStream
from halovae.runtime.request import ProgressHook
from halovae.runtime.vae import VAE

# A compiled graph can hold text but no object, so it finds its VAE here.
HOSTED_BY_KEY: "weakref.WeakValueDictionary[str, HostedVAE]" = weakref.WeakValueDictionary()


class OriginalVAE(Protocol):
    """The host's own VAE, kept for its gradients. `diffusers.original.Original` is one."""

    module: Any
    weights: list[Tensor]

    def check_unchanged(self) -> None: ...

    def gradients(
        self, part: PartName, x: Tensor, numbers: list[Tensor], placeholder: Tensor, upstream: Tensor, wanted: list[int]
    ) -> list[Tensor]: ...


class HostedVAE:
    """Runs a VAE's parts as the hosts' own VAEs do. A host's module and all copies of it share one of these."""

    def __init__(self, vae: VAE) -> None:
        check_type("vae", vae, VAE, "what `halovae.load` returns")
        check_whole_frames(vae.gather)
        self.vae = vae
        self.traits = vae.info.traits
        self.original: OriginalVAE | None = None
        self.key = uuid.uuid4().hex  # torch keeps compiled graphs on disk, so a key must differ between processes too
        HOSTED_BY_KEY[self.key] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def vae_for(self, part: PartName, input_size: tuple[int, ...]) -> VAE:
        """Returns the VAE that is to run a part on an input of these rows and columns."""
        return self.vae

    def run(
        self, part: PartName, x: Tensor, device: torch.device, progress: ProgressHook | None = None, **numbers: Any
    ) -> Tensor:
        """Returns the encoder's moments or the decoder's pixels, on `device`. `numbers` go to `VAE.decode`.

        As in the hosts' own VAEs, frames that do not fill a latent frame are dropped, where `VAE.encode` pads them.
        """
        self._check_gets_results()
        vae = self.vae_for(part, x.shape[-2:]) if x.ndim in (4, 5) else self.vae  # which refuses any other input
        if part == "decoder":
            return vae.decode(x, device=device, progress=progress, **numbers)
        if x.ndim != 5:
            return vae.encode(x, progress=progress).moments.to(device)
        latent_frames = self.traits.frames.source_latent_frames(x.shape[2])
        x = x[:, :, : self.traits.frames.frames_read(latent_frames)]
        return vae.encode(x, progress=progress).moments[:, :, :latent_frames].to(device)

    def open_stream(self, part: PartName, input_size: tuple[int, ...], device: torch.device) -> PushStream[Any]:
        """Opens a stream for an input of these rows and columns. Its results are on `device`."""
        self._check_gets_results()
        return self.vae_for(part, input_size).open_stream(part, device=device)

    def _check_gets_results(self) -> None:
        if self.vae.gather == "rank0" and self.vae.rank != 0:
            raise InputError('this rank gets no results; call `follow` here, or load the VAE with gather="all"')


def check_whole_frames(gather: str) -> None:
    if gather == "none":
        raise InputError('a pipeline needs whole frames; load the VAE with gather="all"')
