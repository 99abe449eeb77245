"""Opens a bundle on one rank, and agrees with the other ranks that they have done the same."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self, get_args

from halovae._util.arguments import as_count, check_flags
from halovae._util.devices import as_current_gpu
from halovae._util.quantities import parse_bytes
from halovae.bundle.folder import Bundle
from halovae.errors import check_choice
from halovae.runtime.backends.choice import BACKENDS, open_backend
from halovae.runtime.backends.tuning import TunedChoices, kept_choices
from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.planning.division import Division
from halovae.runtime.ranks.gathering import Gather
from halovae.runtime.ranks.link import Link
from halovae.runtime.requests.handler import RequestHandler

log = logging.getLogger("halovae")


@dataclass(frozen=True)
class Options:
    """The arguments of `halovae.load` that say how the work is done."""

    backend: str | None
    tiles: int | None
    memory: int | str | None
    strategy: str
    gather: Gather
    compile: bool
    cuda_graphs: bool | None  # None leaves it to the tuning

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
            cuda_graphs=None if self.cuda_graphs is None else bool(self.cuda_graphs),
        )


def open_handler(
    bundle: str | os.PathLike[str] | Bundle, link: Link, options: Options, tuned: TunedChoices | None = None
) -> RequestHandler:
    """Every rank makes this call. If it fails on one, it raises on all. `tuned` takes the place of the cache's."""
    try:
        options = options.checked()
        budget = None if options.memory is None else int(options.memory)
        opened = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
        division = Division(opened.manifest, options.strategy, link.size, options.tiles)
        choices = kept_choices(opened, link.device) if tuned is None else tuned
        if link.size > 1:
            choices = choices.for_several_ranks()
        asks_for_graphs = bool(options.cuda_graphs)
        backend = open_backend(options.backend, opened, link.device, options.compile, asks_for_graphs, budget, choices)
        if tuned is None and backend.name in choices.by_backend and not options.compile:
            log.info("as `halovae bench --tune` has found, %s runs with %s", backend.name, backend.tuning)
        cuda_graphs = backend.tuning.cuda_graphs if options.cuda_graphs is None else options.cuda_graphs
        executor = Executor(opened.manifest, backend, link, budget, cuda_graphs)
        handler = RequestHandler(opened, executor, division, options.gather)
    except Exception as error:
        with _first_contact(link):
            link.fail(explained(error, link.device))
    with _first_contact(link):
        link.meet(handler.intent("load"))
    return handler


@contextmanager
def _first_contact(link: Link) -> Iterator[None]:
    with link.lock, as_current_gpu(link.device):
        link.connect()
        yield
