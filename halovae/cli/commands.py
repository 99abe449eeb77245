"""Each command, as a call into the library. Each imports only what it needs, since the rest may not be installed."""

import json
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist

import halovae
from halovae._util.quantities import format_bytes
from halovae.cli.exits import VALIDATION_MISSED, print_result
from halovae.cli.torchrun import in_job, joined
from halovae.errors import InputError
from halovae.runtime.ranks.processes import resolve_device

_LOAD_OPTIONS = ("backend", "tiles", "memory", "strategy", "timeout", "compile", "cuda_graphs")


def run_command(args: Namespace) -> int:
    """Runs a command on rank 0. Any other ranks follow it, whether `load` starts them or torchrun has."""
    if args.command in _IN_ONE_PROCESS:
        return _IN_ONE_PROCESS[args.command](args)
    options = _flags(args, *_LOAD_OPTIONS)
    if args.command in ("encode-all", "decode-all"):
        from halovae.cli.datasets import run_on_data_set

        return run_on_data_set(args, options)
    command = _ON_RANKS[args.command]
    if not in_job():
        _check_enough_gpus(args.gpus or 1, args.device)
        return command(args, {**options, "gpus": args.gpus, "device": args.device})
    with joined(args.device, args.gpus, args.timeout) as (group, device):
        options |= {"group": group, "device": device}
        return command(args, options) if dist.get_rank() == 0 else _follow(args, options)


def _flags(args: Namespace, *names: str) -> dict[str, Any]:
    """Returns some flags as keyword arguments of the same names."""
    return {name: getattr(args, name) for name in names}


def _check_enough_gpus(ranks: int, device: str | None) -> None:
    """Raises the error that `load` would, in the words of the command line."""
    if ranks == 1 or (device is not None and resolve_device(device).type != "cuda"):
        return
    gpus = torch.cuda.device_count()
    if gpus < ranks:
        raise InputError(f"--gpus {ranks} needs as many GPUs, found {gpus}; for ranks on the CPU, add --device cpu")


def _follow(args: Namespace, options: dict[str, Any]) -> int:
    if args.command == "serve":
        from halovae.cli import serving

        return serving.follow(args, options)
    with halovae.load(args.bundle, **options) as vae:
        vae.follow()
    return 0


def export(args: Namespace) -> int:
    from halovae.exporters.rewrites.table import REWRITES
    from halovae.models.checkpoints.readers import read_json

    rewrites = dict.fromkeys(REWRITES if "all" in args.no_rewrite else args.no_rewrite, False)
    parts = [part.strip() for part in args.parts.split(",")]
    config = None if args.config is None else read_json(args.config)
    flags = _flags(args, "family", "dtype", "encoder_dtype", "whole", "axis", "standalone")
    halovae.export(args.source, args.out, parts=parts, rewrites=rewrites, config=config, **flags)
    return 0


def build(args: Namespace) -> int:
    flags = _flags(args, "max_size", "tiles", "memory", "strategy", "workspace", "optimization_level", "portable")
    flags |= _flags(args, "max_batch", "max_chunk")
    halovae.build(args.bundle, backend=args.backend, gpus=args.gpus or 1, **flags)
    return 0


def prune(args: Namespace) -> int:
    from halovae.engines.prune import prune

    pruned = prune(args.bundle)
    print_result(f"deleted {pruned.files} unused files, {format_bytes(pruned.nbytes)} in all")
    return 0


def demo(args: Namespace) -> int:
    from halovae.cli.demo import run_demo

    return run_demo(args.out)


def doctor(args: Namespace) -> int:
    from halovae.tools.doctor import examine

    print_result(examine())
    return 0


def inspect(args: Namespace) -> int:
    from halovae.tools.inspect import describe, render

    if args.stage is not None:
        from halovae.tools.stage_listing import list_stages

        listings = list_stages(args.bundle, args.stage)
        text = "\n\n".join("\n".join(lines) for lines in listings.values())
        print_result(json.dumps(listings, indent=2) if args.json else text)
        return 0
    facts = describe(args.bundle, args.size, args.gpus or 1, args.tiles, args.memory, args.strategy, args.backend)
    print_result(json.dumps(facts, indent=2) if args.json else render(facts))
    return 0


def encode(args: Namespace, options: dict[str, Any]) -> int:
    from halovae.io.encoding import encode_file

    with halovae.load(args.bundle, **options) as vae:
        encode_file(vae, args.input, args.out, **_flags(args, "latent_space", "logvar", "allow_damaged"))
    return 0


def decode(args: Namespace, options: dict[str, Any]) -> int:
    from halovae.io.decoding import decode_file

    reading = _flags(args, "latent_space", "latent_layout", "timestep")
    writing = _flags(args, "fps", "codec", "pix_fmt", "crf", "audio_from", "allow_damaged")
    with halovae.load(args.bundle, **options) as vae:
        decode_file(vae, args.input, args.out, **reading, **writing)
    return 0


def validate(args: Namespace, options: dict[str, Any]) -> int:
    flags = _flags(args, "checkpoint", "reference", "input", "size", "frames", "report")
    report = halovae.validate(args.bundle, **flags, **options)
    assert report is not None  # as this is rank 0
    print_result(report.to_json() if args.json else report)
    return 0 if report.passed else VALIDATION_MISSED


def bench(args: Namespace, options: dict[str, Any]) -> int:
    if args.tune or args.against is not None:
        return _contest(args, options)
    from halovae.tools.bench import measure, render

    figures = measure(args.bundle, args.size, args.frames, **options)
    print_result(json.dumps(figures, indent=2) if args.json else render(figures))
    return 0


def _contest(args: Namespace, options: dict[str, Any]) -> int:
    """Runs --tune and --against. The tuning comes first, so that the comparison shows its result."""
    figures, texts, is_right = {}, [], True
    if args.tune:
        from halovae.tools import tuner

        figures["tuning"] = tuner.tune(args.bundle, args.size, args.frames, **options)
        texts.append(tuner.render(figures["tuning"]))
    if args.against is not None:
        from halovae.tools import comparison

        figures["comparison"] = comparison.compare(args.bundle, args.against, args.size, args.frames, **options)
        texts.append(comparison.render(figures["comparison"]))
        is_right = comparison.all_backends_are_right(figures["comparison"])
    print_result(json.dumps(figures, indent=2) if args.json else "\n\n".join(texts))
    return 0 if is_right else VALIDATION_MISSED


def serve(args: Namespace, options: dict[str, Any]) -> int:
    from halovae.cli import serving

    return serving.serve(args, options)


_IN_ONE_PROCESS = {command.__name__: command for command in (export, build, prune, demo, doctor, inspect)}
_ON_RANKS = {command.__name__: command for command in (encode, decode, validate, bench, serve)}
