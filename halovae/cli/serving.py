"""`halovae serve`: its bundles and their names, its token, and the ranks that follow it."""

import os
import queue
import re
import threading
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from halovae._util.arguments import FrameSize
from halovae._util.signals import ignore_termination
from halovae.errors import InputError
from halovae.integrations.server.bundles import loaded
from halovae.runtime.vae import VAE

_TOKEN_VARIABLE = "HALOVAE_TOKEN"
_NAME = re.compile("[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_ROUTES = ("decode", "encode", "health", "info", "live", "metrics", "openapi.json")


def serve(args: Namespace, options: dict[str, Any]) -> int:
    from halovae.integrations.server import running
    from halovae.integrations.server.limits import ServerLimits

    sources = named_bundles(args.bundles)
    warmup, token = _sizes_by_name(args.warmup, sources), _token(args.token_file)
    limits = ServerLimits(**{field.name: getattr(args, field.name) for field in fields(ServerLimits)})
    with loaded(sources, options) as bundles:
        running.serve(bundles, args.host, args.port, limits, token, warmup, args.fps)
    return 0


def follow(args: Namespace, options: dict[str, Any]) -> int:
    """Follows rank 0 in a torchrun job, with a thread for each bundle. Rank 0 wakes only one of them at a time."""
    endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def follow_one(vae: VAE) -> None:
        try:
            vae.follow()
        except BaseException as error:
            endings.put(error)
        else:
            endings.put(None)

    with loaded(named_bundles(args.bundles), options) as bundles:
        ignore_termination()  # at a signal, rank 0 goes on until its requests have ended
        for vae in bundles.vaes.values():
            threading.Thread(target=follow_one, args=(vae,), name="halovae-follower", daemon=True).start()
        for _ in bundles.vaes:
            if (error := endings.get()) is not None:
                raise error
    return 0


def named_bundles(words: Sequence[str]) -> dict[str, str]:
    """Reads BUNDLE or NAME=BUNDLE..., and returns the bundles by name. A lone one that has none gets "".

    A lone word is a BUNDLE if it names a folder, as lr=0.1 may, or if it cannot start with a name, as runs/lr=0.1.
    """
    if len(words) == 1:
        name, equals, _ = words[0].partition("=")
        if not equals or Path(name).name != name or Path(words[0]).is_dir():
            return {"": words[0]}
    sources: dict[str, str] = {}
    for word in words:
        name, equals, source = word.partition("=")
        if not equals or not source:
            raise InputError(f"expected NAME=BUNDLE, found {word!r}; only a lone bundle needs no name")
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a bundle; use up to 64 letters, digits, dots, dashes and underscores, "
                "and start with a letter or a digit"
            )
        if name in _ROUTES:
            raise InputError(f"{name!r} cannot name a bundle, since /{name} is a route; choose another name")
        if name in sources:
            raise InputError(f"two bundles have the name {name!r}; give each its own")
        sources[name] = source
    return sources


def _sizes_by_name(
    warmup: Sequence[tuple[str | None, FrameSize]], names: Collection[str]
) -> dict[str, list[FrameSize]]:
    """Returns the sizes that each bundle warms up at. One that names no bundle is for all."""
    for name, _ in warmup:
        if name is not None and name not in names:
            raise InputError(f"--warmup names the bundle {name!r}, and no NAME=BUNDLE has that name")
    return {name: [size for owner, size in warmup if owner in (None, name)] for name in names}


def _token(file: Path | None) -> str | None:
    """Reads the server's token. It is never a flag's value, which every user of the host could see."""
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
