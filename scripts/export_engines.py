"""From a checkpoint to validated TensorRT engines: export, build, validate."""

import argparse
import sys

from halovae.cli import guarded, main
from halovae.cli.parser import SIZE, add_build_flags, add_export_flags


def run(args: argparse.Namespace) -> int:
    from halovae.cli import commands

    commands.export(args)
    commands.build(argparse.Namespace(**vars(args), bundle=args.out))
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_export_flags(parser)
    add_build_flags(parser)
    parser.add_argument("--validate-size", metavar="HxW", type=SIZE, default=(256, 256), help="default: 256x256")
    parser.add_argument(
        "--validate-on-cpu", action="store_true", help="with no GPU at hand: check the graphs, though not the engines"
    )
    args = parser.parse_args()
    size = "x".join(map(str, map(min, args.validate_size, args.max_size)))
    check = ["validate", str(args.out), f"--checkpoint={args.source}", f"--size={size}", f"--strategy={args.strategy}"]
    check += ["--device=cpu"] if args.validate_on_cpu else [f"--backend={args.backend}"]
    check += [f"--{name}={value}" for name in ("gpus", "tiles", "memory") if (value := getattr(args, name))]
    sys.exit(guarded(lambda: run(args)) or main(check))
