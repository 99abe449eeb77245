"""The encoder's result."""

import torch
from torch import Tensor

from halovae._util.arguments import check_type
from halovae.errors import reporting_memory


class Posterior:
    """A diagonal Gaussian over latents. `moments` holds the mean, then the log-variance, along its channels.

    Of an encoder that has no variance it holds only the mean, which is then every sample too.
    """

    def __init__(self, moments: Tensor, has_variance: bool = True) -> None:
        self.moments = moments
        if has_variance:
            self.mean, logvar = moments.chunk(2, dim=1)
            self.logvar = logvar.clamp(-30.0, 20.0)
        else:
            self.mean, self.logvar = moments, torch.full_like(moments, -torch.inf)

    def mode(self) -> Tensor:
        return self.mean

    @reporting_memory()
    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        if generator is not None:
            check_type("generator", generator, torch.Generator, "a torch.Generator")
        device = self.mean.device if generator is None else generator.device
        noise = torch.randn(self.mean.shape, generator=generator, device=device, dtype=self.mean.dtype)
        return self.mean + torch.exp(0.5 * self.logvar) * noise.to(self.mean.device)
