"""Each command, as a call into the library."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import halovae
from halovae.cli import MISS
from halovae.cli.launch import in_job, joined, launch

_RUN_OPTIONS = ("backend", "tiles", "memory", "strategy", "timeout", "compile", "cuda_graphs")


def run(args: Namespace, argv: Sequence[str]) -> int:
    if args.command in _LOCAL:
        return _LOCAL[args.command](args)
    if (args.gpus or 1) > 1 and not in_job():
        return launch(argv, args.gpus, args.device)
    with joined(args.device, args.gpus, args.timeout) as (group, device):
        options = {name: getattr(args, name) for name in _RUN_OPTIONS}
        return _ON_RANKS[args.command](args, {**options, "group": group, "device": device})


def export(args: Namespace) -> int:
    from halovae.exporters.rewrites.table import REWRITES
    from halovae.models.checkpoints.readers import read_json

    off = REWRITES if "all" in args.no_rewrite else args.no_rewrite
    halovae.export(
        args.source,
        args.out,
        family=args.family,
        dtype=args.dtype,
        parts=[part.strip() for part in args.parts.split(",")],
        whole=args.whole,
        axis=args.axis,
        rewrites=dict.fromkeys(off, False),
        config=args.config and read_json(args.config),
    )
    return 0


def build(args: Namespace) -> int:
    layout = {"gpus": args.gpus or 1, "tiles": args.tiles, "memory": args.memory, "strategy": args.strategy}
    halovae.build(args.bundle, backend=args.backend, max_size=args.max_size, **layout)
    return 0


def demo(args: Namespace) -> int:
    from halovae.cli.demo import run_demo

    return run_demo(args.out)


def doctor(args: Namespace) -> int:
    from halovae.tools.doctor import examine

    print(examine())
    return 0


def inspect(args: Namespace) -> int:
    from halovae.tools.inspect import describe, render

    if args.stage is not None:
        from halovae.tools.stage_listing import list_stages

        listings = list_stages(args.bundle, args.stage)
        print(json.dumps(listings, indent=2) if args.json else "\n\n".join(map("\n".join, listings.values())))
        return 0
    facts = describe(args.bundle, args.size, args.gpus or 1, args.tiles, args.memory, args.strategy, args.backend)
    print(json.dumps(facts, indent=2) if args.json else render(facts))
    return 0


def encode(args: Namespace, options: dict[str, Any]) -> int:
    from halovae.io.coding import encode_file

    with halovae.load(args.bundle, gather="rank0", **options) as vae:
        encode_file(vae, args.input, args.out, args.latent_space)
    return 0


def decode(args: Namespace, options: dict[str, Any]) -> int:
    from halovae.io.coding import decode_file

    with halovae.load(args.bundle, gather="rank0", **options) as vae:
        decode_file(vae, args.input, args.out, args.latent_space, args.fps)
    return 0


def validate(args: Namespace, options: dict[str, Any]) -> int:
    asked = {name: getattr(args, name) for name in ("checkpoint", "input", "size", "frames", "report")}
    report = halovae.validate(args.bundle, **asked, **options)
    if report is None:
        return 0
    print(report.to_json() if args.json else report)
    return 0 if report.passed else MISS


def bench(args: Namespace, options: dict[str, Any]) -> int:
    from halovae.tools.bench import measure, render

    figures = measure(args.bundle, args.size, args.frames, **options)
    if figures is not None:
        print(json.dumps(figures, indent=2) if args.json else render(figures))
    return 0


_LOCAL = {command.__name__: command for command in (export, build, demo, doctor, inspect)}
_ON_RANKS = {command.__name__: command for command in (encode, decode, validate, bench)}
