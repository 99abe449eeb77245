"""From a checkpoint to validated TensorRT engines: export, build, validate."""

import argparse
import sys

from halovae.cli import main
from halovae.cli.exits import guarded
from halovae.cli.parser import SIZE, add_build_flags, add_export_flags


def export_and_build(args: argparse.Namespace) -> int:
    from halovae.cli import commands

    commands.export(argparse.Namespace(**vars(args), standalone=False))
    commands.build(argparse.Namespace(**vars(args), bundle=args.out))
    return 0


def validate_command(args: argparse.Namespace) -> list[str]:
    height, width = (min(wanted, most) for wanted, most in zip(args.validate_size, args.max_size[0], strict=True))
    words = ["validate", str(args.out), f"--checkpoint={args.source}", f"--size={height}x{width}"]
    words.append("--device=cpu" if args.validate_on_cpu else f"--backend={args.backend}")
    for name in ("strategy", "gpus", "tiles", "memory"):
        if getattr(args, name) is not None:
            words.append(f"--{name}={getattr(args, name)}")
    return words


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_export_flags(parser)
    add_build_flags(parser)
    parser.add_argument("--validate-size", metavar="HxW", type=SIZE, default=(256, 256), help="default: 256x256")
    parser.add_argument(
        "--validate-on-cpu", action="store_true", help="with no GPU at hand: check the graphs, though not the engines"
    )
    args = parser.parse_args()
    exit_code = guarded(lambda: export_and_build(args))
    if exit_code == 0:
        exit_code = main(validate_command(args))
    sys.exit(exit_code)
