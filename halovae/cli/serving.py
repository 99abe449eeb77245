"""`halovae serve`. Rank 0 is the server, and any other ranks follow it."""

import os
import signal
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

import halovae
from halovae.cli.exits import ending_signals
from halovae.errors import InputError
from halovae.integrations.server.limits import Limits
from halovae.integrations.server.running import serve

_TOKEN_VARIABLE = "HALOVAE_TOKEN"


def run_server(args: Namespace, options: dict[str, Any]) -> None:
    token = _token(args.token_file)
    limits = Limits(**{field.name: getattr(args, field.name) for field in fields(Limits)})
    with halovae.load(args.bundle, **options) as vae:
        if vae.rank == 0:
            serve(vae, args.host, args.port, limits, token, args.warmup, args.fps)
            return
        # A launcher passes a signal on to every rank, and rank 0 needs this one to finish the requests that it has.
        for number in (signal.SIGINT, *ending_signals()):
            signal.signal(number, signal.SIG_IGN)
        vae.follow()


def _token(file: Path | None) -> str | None:
    """It is never a flag's value, which every user of the host could see."""
    if file is not None:
        source, text = str(file), file.read_text(encoding="utf-8-sig", errors="replace")
    elif _TOKEN_VARIABLE in os.environ:
        source, text = _TOKEN_VARIABLE, os.environ[_TOKEN_VARIABLE]
    else:
        return None
    token = text.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{source} must hold a token: one line of printable ASCII")
    return token
