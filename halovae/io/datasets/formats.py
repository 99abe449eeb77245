"""Makes the job of `encode-all` from its flags, or refuses them before any file is read."""

import logging

from halovae._util.quantities import ceil_div
from halovae.errors import InputError
from halovae.io.datasets.architectures import fitting_architectures
from halovae.io.datasets.buckets import Buckets, KohyaBuckets, require_opencv
from halovae.io.datasets.encode_job import EncodeJob, EncodeOptions
from halovae.io.datasets.trainers import KohyaJob, MusubiJob
from halovae.io.encoding import check_has_variance
from halovae.runtime.tensors import frame_format, stated_space
from halovae.runtime.vae import Info

log = logging.getLogger("halovae")

# The trainers' defaults.
_MUSUBI_STEP = 16
_KOHYA_STEP, _KOHYA_MIN_SIDE, _KOHYA_MAX_SIDE = 64, 256, 1024


def encode_job(info: Info, options: EncodeOptions) -> EncodeJob:
    _check_flags_apply(options)
    frame_format(info.traits, "encoder")  # raises if no file can hold its input
    return _own_job(info, options) if options.format == "halovae" else _trainers_job(info, options)


def _own_job(info: Info, options: EncodeOptions) -> EncodeJob:
    if options.logvar:
        check_has_variance(info)
    if options.latent_space == "diffusion":
        stated_space(info.traits)
    if options.resolution is None:
        return EncodeJob(info, options, buckets=None)
    step = 2 * info.stride  # diffusion models take blocks of 2x2 latents
    return EncodeJob(info, options, _buckets(options, step, least_step=info.stride * info.traits.pack))


def _trainers_job(info: Info, options: EncodeOptions) -> EncodeJob:
    architecture, *others = fitting_architectures(options.format, info.traits, options.architecture)
    if architecture.is_normalised and architecture.vae.space is None:
        stated_space(info.traits)
    other_names = ", ".join(other.name for other in others)
    log.info("writing for %s%s", architecture.name, f"; --architecture can also be {other_names}" if others else "")
    if options.format == "musubi":
        buckets = _buckets(options, _MUSUBI_STEP, architecture.least_step)
        _say_trainers_settings(buckets)
        return MusubiJob(info, options, buckets, architecture)
    kohyas = _kohya_buckets(options, architecture.least_step)
    sides = f"min_bucket_reso = {kohyas.min_side}, max_bucket_reso = {kohyas.max_side}"
    _say_trainers_settings(
        kohyas, f"bucket_reso_steps = {kohyas.step}", sides if options.resolution else "a max_bucket_reso above that"
    )
    return KohyaJob(info, options, kohyas, architecture)


def _check_flags_apply(options: EncodeOptions) -> None:
    flags = {  # each with its value, and the formats that take it
        "--architecture": (options.architecture, ("musubi", "kohya")),
        "--bucket-step": (options.bucket_step, ("halovae", "kohya")),
        "--min-side": (options.min_side, ("kohya",)),
        "--max-side": (options.max_side, ("kohya",)),
        "--latent-space": (options.latent_space, ("halovae",)),
        "--logvar": (options.logvar, ("halovae",)),
    }
    for flag, (value, formats) in flags.items():
        if value and options.format not in formats:
            raise InputError(f"{flag} is for --format {' and '.join(formats)}, not {options.format}; leave it out")
    if options.format == "halovae" and options.resolution is None and (options.bucket_step or options.no_upscale):
        raise InputError("--bucket-step and --no-upscale are about buckets; give --resolution too")


def _buckets(options: EncodeOptions, default_step: int, least_step: int) -> Buckets:
    require_opencv()
    step = options.bucket_step or default_step
    if step % least_step != 0:
        raise InputError(f"--bucket-step must be a multiple of {least_step} for this model, found {step}")
    if options.resolution is not None and min(options.resolution) < step:
        raise InputError(f"--resolution must have sides of at least {step}, which is the buckets' step")
    return Buckets(options.resolution, step, upscales=options.resolution is not None and not options.no_upscale)


def _kohya_buckets(options: EncodeOptions, least_step: int) -> KohyaBuckets:
    """The trainer's default range of sides is widened to hold the resolution, without which it would not start."""
    plain = _buckets(options, _KOHYA_STEP, least_step)
    step, sides = plain.step, options.resolution or (_KOHYA_MIN_SIDE, _KOHYA_MAX_SIDE)
    min_side = max((options.min_side or min(_KOHYA_MIN_SIDE, *sides)) // step, 1) * step
    max_side = ceil_div(options.max_side or max(_KOHYA_MAX_SIDE, *sides), step) * step
    if options.resolution is not None and not min_side <= min(sides) <= max(sides) <= max_side:
        raise InputError(f"--resolution must have sides from --min-side {min_side} to --max-side {max_side}")
    return KohyaBuckets(plain.resolution, step, plain.upscales, min_side, max_side)


def _say_trainers_settings(buckets: Buckets, *others: str) -> None:
    """The trainer works out the buckets again, and must get the same."""
    resolution = "a resolution above that of any item"
    if buckets.resolution is not None:
        resolution = f"resolution = {list(buckets.resolution[::-1])}"
    no_upscale = f"bucket_no_upscale = {str(not buckets.upscales).lower()}"
    log.info("in the trainer's data set, use %s", ", ".join([resolution, "enable_bucket = true", no_upscale, *others]))
