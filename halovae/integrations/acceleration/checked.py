"""Exports, loads and checks a host's VAE."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from halovae._util.devices import lacks_bfloat16
from halovae.bundle.dtypes import dtype_name
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES, measure, relative_error
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, CheckpointError
from halovae.exporters.precision import blame_rounding
from halovae.integrations.acceleration.cache import cached_bundle
from halovae.integrations.acceleration.loading import AccelerationOptions, SelfBuildingVAE
from halovae.integrations.hosted import HostedVAE
from halovae.models.nn.autoencoder import Autoencoder
from halovae.runtime.backends.choice import BACKENDS
from halovae.runtime.backends.names import TENSORRT_MODULES, TORCH, TRITON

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


def checked_vae(
    model: Autoencoder,
    options: AccelerationOptions,
    samples: Mapping[PartName, tuple[Tensor, Tensor]],  # a small input, and its result in float32
    further_check: Callable[[HostedVAE], None] = lambda hosted: None,
) -> HostedVAE:
    """Returns the model, loaded from its cached bundle, once it has matched the samples and passed any other check."""
    bundle, claim = _bundle_for_the_device(model, options)
    hosted = SelfBuildingVAE(bundle, options, claim)
    try:
        if options.takes_the_default_on_a_gpu and hosted.vae.backend == TORCH:
            raise OriginalIsFaster("`halovae doctor` says what the other backends lack")
        for part, (x, expected) in samples.items():
            _check_sample(hosted, model, part, x, expected, has_a_named_dtype=options.dtypes[part] is not None)
        further_check(hosted)
    except BaseException:
        hosted.vae.close()
        raise
    return hosted


def check_result(hosted: HostedVAE, part: PartName, result: Tensor, expected: Tensor, expected_dtype: str) -> None:
    """Raises CheckpointError if a result is further from the host's own than the rounding of both explains."""
    _check_shape(hosted, part, result, expected)
    error = relative_error(result.cpu(), expected.cpu())
    _check_error(hosted, part, error, TOLERANCES[_dtype_of(hosted, part)] + TOLERANCES[expected_dtype])


def _bundle_for_the_device(model: Autoencoder, options: AccelerationOptions) -> tuple[Path, object]:
    """Returns a cached bundle and its claim. An unnamed type is float32 on a CPU, and where the GPU lacks bfloat16."""
    if options.device.type == "cpu":
        return cached_bundle(model, {part: dtype or "float32" for part, dtype in options.dtypes.items()})
    bundle, claim = cached_bundle(model, options.dtypes)
    measured = Bundle(bundle).manifest.dtypes
    too_new = [part for part, dtype in measured.items() if dtype == "bfloat16" and options.dtypes[part] is None]
    if too_new and lacks_bfloat16(options.device):
        return cached_bundle(model, {**options.dtypes, **measured, **dict.fromkeys(too_new, "float32")})
    return bundle, claim


def _check_sample(
    hosted: HostedVAE, model: Autoencoder, part: PartName, x: Tensor, expected: Tensor, has_a_named_dtype: bool
) -> None:
    vae, traits, dtype = hosted.vae_for(part, x.shape[-2:]), hosted.traits, _dtype_of(hosted, part)
    found = vae.decode(x, **traits.sample_numbers(part)) if part == "decoder" else vae.encode(x)
    if found is None:  # only rank 0 of this group gets results
        return
    result = (found if isinstance(found, Tensor) else found.moments).cpu()
    _check_shape(hosted, part, result, expected)
    error = measure(traits, part, result, expected, dim=-2, borders=[]).needed_tolerance
    cause = blame_rounding(model, part, x, dtype, error) if error > TOLERANCES[dtype] else None
    if cause is None:
        _check_error(hosted, part, error, TOLERANCES[dtype])
        return
    problem = f"{_subject(hosted, part)} is off the original by {error:.2g} (relative L2); {cause}"
    if not has_a_named_dtype:
        raise CheckpointError(problem)
    log.warning("%s", problem)


def _check_shape(hosted: HostedVAE, part: PartName, result: Tensor, expected: Tensor) -> None:
    if result.shape != expected.shape:
        raise CheckpointError(
            f"{_subject(hosted, part)} gives the shape {tuple(result.shape)}, and the original gives "
            f"{tuple(expected.shape)}; this variant of the model is not supported"
        )


def _check_error(hosted: HostedVAE, part: PartName, error: float, tolerance: float) -> None:
    if error > tolerance:
        raise CheckpointError(
            f"{_subject(hosted, part)} is off the original by {error:.2g} (relative L2), where rounding explains "
            f"{tolerance:.2g}; undo any patch of the original, or try another `dtype` or `backend`"
        )
    log.info("%s is within %.2g of the original (relative L2)", _subject(hosted, part), error)


def _dtype_of(hosted: HostedVAE, part: PartName) -> str:
    return dtype_name(hosted.vae.encoder_dtype if part == "encoder" else hosted.vae.dtype)


def _subject(hosted: HostedVAE, part: PartName) -> str:
    return f"the {part} of this {hosted.traits.title}, in {_dtype_of(hosted, part)} on {hosted.vae.backend},"
