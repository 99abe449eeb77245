"""The commands `encode-all` and `decode-all`."""

import logging
from argparse import Namespace
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from halovae.bundle.folder import Bundle
from halovae.cli.torchrun import in_job
from halovae.errors import InputError
from halovae.io.datasets.decode_job import DecodeJob, DecodeOptions
from halovae.io.datasets.driver import Workers, convert_all
from halovae.io.datasets.encode_job import EncodeOptions
from halovae.io.datasets.formats import encode_job
from halovae.io.datasets.jobs import Job
from halovae.io.datasets.on_one_machine import convert_on_devices
from halovae.io.datasets.on_ray import convert_on_ray
from halovae.io.datasets.worker import Setup
from halovae.runtime.ranks.processes import resolve_device
from halovae.runtime.vae import Info

log = logging.getLogger("halovae")


def run_on_data_set(args: Namespace, load_options: dict[str, Any]) -> int:
    if in_job():
        raise InputError(f"{args.command} starts its own workers; run it without torchrun, with --gpus or --ray")
    bundle = Bundle(args.bundle)
    bundle.part("encoder" if args.command == "encode-all" else "decoder")  # raises if the bundle lacks it
    setup = Setup(_job(args, Info.of(bundle.manifest)), bundle.path, bundle.id, args.out.absolute(), load_options)
    with logging_redirect_tqdm([log]):  # so that a line does not run into the progress bar
        summary = convert_all(setup, args.inputs, _workers(args), args.overwrite)

    log.info(
        "%d written to %s, %d finished before, %d failed",
        summary.converted,
        args.out,
        summary.skipped,
        len(summary.failures),
    )
    if summary.failures:
        log.error("these failed:\n  %s", "\n  ".join(sorted(summary.failures)))
        raise InputError(f"{len(summary.failures)} of the inputs failed; the same command tries only those again")
    return 0


def _job(args: Namespace, info: Info) -> Job:
    def flags(options: Any) -> dict[str, Any]:
        return {field.name: getattr(args, field.name) for field in fields(options)}

    if args.command == "encode-all":
        return encode_job(info, EncodeOptions(**flags(EncodeOptions)))
    return DecodeJob(info, DecodeOptions(**flags(DecodeOptions)))


def _workers(args: Namespace) -> Workers:
    if args.ray is not None:
        return partial(convert_on_ray, args.ray, args.gpus, args.device)
    first, count = resolve_device(args.device), args.gpus or 1
    if count == 1 or (first.type != "cuda" and args.device is not None):
        return partial(convert_on_devices, [first] * count)
    gpus = torch.cuda.device_count()
    if gpus < count:
        raise InputError(f"--gpus {count} needs as many GPUs, found {gpus}; for workers on the CPU, add --device cpu")
    return partial(convert_on_devices, [torch.device("cuda", (first.index + index) % gpus) for index in range(count)])
