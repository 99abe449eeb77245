"""Exports, loads and checks a host's VAE."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import BackendError, CheckpointError
from halovae.integrations.acceleration.cache import cached_bundle
from halovae.integrations.acceleration.engines import SelfBuildingVAE
from halovae.integrations.acceleration.options import AccelerationOptions
from halovae.integrations.hosted import HostedVAE
from halovae.models.nn.autoencoder import Autoencoder
from halovae.runtime.backends.choice import BACKENDS
from halovae.runtime.backends.names import TENSORRT_MODULES, TORCH, TRITON
from halovae.tools.validation.metrics import TOLERANCES, relative_error

log = logging.getLogger("halovae")


class OriginalIsFaster(Exception):
    """Tells a host to keep its own VAE. The message says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            "the original VAE stays, because on this GPU only halovae's torch backend is ready, and that is slower "
            f'unless it is compiled. {reason}. To use it anyway, set `backend` to "torch"'
        )


def require_a_fast_backend(options: AccelerationOptions) -> None:
    """Raises OriginalIsFaster if it is clear before any export that the default would be slow."""
    if not options.takes_the_default_on_a_gpu:
        return
    reasons = {}
    for name in (*TENSORRT_MODULES, TRITON):
        try:
            BACKENDS[name].require_ready(name, options.device)
        except BackendError as error:
            reasons[name] = error
        else:
            return
    raise OriginalIsFaster(f"As for triton: {reasons[TRITON]}")


class Comparison(NamedTuple):
    """What a part gives for a small input in halovae, and in the host's own VAE."""

    part: PartName
    result: Tensor
    expected: Tensor
    expected_tolerance: float = 0.0  # for the host's own rounding, if it does not compute in float32


def checked_vae(
    model: Autoencoder, options: AccelerationOptions, compare: Callable[[HostedVAE], list[Comparison]]
) -> HostedVAE:
    """Returns the model, loaded from its cached bundle, once all of its comparisons with the host's VAE have passed."""
    dtype = options.dtype_for(model.traits)
    hosted = SelfBuildingVAE(cached_bundle(model, dtype), options)
    try:
        if options.takes_the_default_on_a_gpu and hosted.vae.backend == TORCH:
            raise OriginalIsFaster("`halovae doctor` says what the other backends lack")
        for comparison in compare(hosted):
            _check(comparison, hosted, dtype)
    except BaseException:
        hosted.vae.close()
        raise
    return hosted


def _check(comparison: Comparison, hosted: HostedVAE, dtype: str) -> None:
    part, result, expected, expected_tolerance = comparison
    subject = f"the {part} of this {hosted.traits.title}, in {dtype} on {hosted.vae.backend},"
    if result.shape != expected.shape:
        raise CheckpointError(
            f"{subject} gives the shape {tuple(result.shape)}, and the original gives {tuple(expected.shape)}; "
            "this variant of the model is not supported"
        )
    error, tolerance = relative_error(result.cpu(), expected.cpu()), TOLERANCES[dtype] + expected_tolerance
    if error > tolerance:
        raise CheckpointError(
            f"{subject} is off the original by {error:.2g} (relative L2), where rounding explains {tolerance:.2g}; "
            "undo any patch of the original, or try another `dtype` or `backend`"
        )
    log.info("%s is within %.2g of the original (relative L2)", subject, error)
