"""The command line. Nothing heavy is imported until the arguments have been read."""

import logging
from collections.abc import Sequence

from halovae.cli.exits import guarded
from halovae.cli.parser import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)

    def run() -> int:
        from halovae.cli.commands import run_command

        return run_command(args)

    if args.verbose:
        return guarded(run, logging.DEBUG)
    return guarded(run, logging.WARNING if args.quiet else logging.INFO)
