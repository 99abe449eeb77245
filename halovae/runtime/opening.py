"""Opens a bundle on one rank, and agrees with the other ranks that they have done the same."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self, get_args

from halovae._util.arguments import as_count, check_flags
from halovae._util.devices import as_current_gpu
from halovae._util.units import parse_bytes
from halovae.bundle.folder import Bundle
from halovae.errors import check_choice
from halovae.runtime.backends.choice import BACKENDS, open_backend
from halovae.runtime.execution.executor import Executor
from halovae.runtime.planning.division import Division
from halovae.runtime.ranks.gathering import Gather
from halovae.runtime.ranks.link import Link
from halovae.runtime.requests.handler import RequestHandler


@dataclass(frozen=True)
class Options:
    """The arguments of `halovae.load` that say how the work is done."""

    backend: str | None
    tiles: int | None
    memory: int | str | None
    strategy: str
    gather: Gather
    compile: bool
    cuda_graphs: bool

    def checked(self) -> Self:
        """Returns them in plain types, with the memory in bytes. The strategy depends on the bundle."""
        if self.backend is not None:
            check_choice("backend", self.backend, BACKENDS)
        check_flags(compile=self.compile, cuda_graphs=self.cuda_graphs)
        check_choice("gather", self.gather, get_args(Gather))
        return replace(
            self,
            tiles=None if self.tiles is None else as_count("tiles", self.tiles),
            memory=None if self.memory is None else parse_bytes(self.memory),
            compile=bool(self.compile),
            cuda_graphs=bool(self.cuda_graphs),
        )


def open_handler(bundle: str | os.PathLike[str] | Bundle, link: Link, options: Options) -> RequestHandler:
    """Every rank makes this call. If it fails on one, it raises on all."""
    try:
        options = options.checked()
        budget = None if options.memory is None else int(options.memory)
        opened = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
        division = Division(opened.manifest, options.strategy, link.size, options.tiles)
        backend = open_backend(options.backend, opened, link.device, options.compile, options.cuda_graphs, budget)
        executor = Executor(opened.manifest, backend, link, budget, options.cuda_graphs)
        handler = RequestHandler(opened, executor, division, options.gather)
    except Exception as error:
        with _first_contact(link):
            link.fail(error)
    with _first_contact(link):
        link.meet(handler.intent("load"))
    return handler


@contextmanager
def _first_contact(link: Link) -> Iterator[None]:
    with link.lock, as_current_gpu(link.device):
        link.connect()
        yield
