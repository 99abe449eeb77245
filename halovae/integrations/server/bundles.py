"""Loads a server's bundles, and has them take turns in one budget of memory.

Only one bundle works at a time, and the others hold no buffers meanwhile. They keep their weights too, if the budget
has room for that.
"""

import logging
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from halovae._util.quantities import format_bytes
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.runtime.backends.base import Backend
from halovae.runtime.backends.choice import open_backend
from halovae.runtime.backends.tuning import kept_choices
from halovae.runtime.ranks.processes import resolve_device
from halovae.runtime.vae import VAE, load

log = logging.getLogger("halovae")

_SHARE_FOR_WEIGHTS = 0.5  # of the budget; if all weights take more, too little would be left for the work


class Bundles:
    """The VAEs of a server, by name. A lone one may have the name "". Only the VAE's thread calls the methods."""

    def __init__(self, vaes: Mapping[str, VAE], keeps_weights: bool = True) -> None:
        self.vaes, self._keeps_weights = vaes, keeps_weights
        self.changes = 0  # of the VAE whose turn it is
        self._current: VAE | None = None
        self._idle_with_weights: set[VAE] = set()

    def take_turn(self, name: str) -> VAE:
        """Returns a VAE, once the one that has worked before it has made room."""
        vae, previous = self.vaes[name], self._current
        if previous is not None and previous is not vae:
            previous.release(keep_weights=self._keeps_weights)
            if self._keeps_weights:
                self._idle_with_weights.add(previous)
                if previous.device.type == "cuda":
                    torch.cuda.empty_cache()  # each VAE has its own stream, and could not use the other's blocks
            self.changes += 1
        self._idle_with_weights.discard(vae)
        self._current = vae
        return vae

    def release_idle_weights(self) -> bool:
        """Makes all the room that there is for the VAE whose turn it is. Returns whether that has freed any."""
        has_freed = bool(self._idle_with_weights)
        while self._idle_with_weights:
            self._idle_with_weights.pop().release()
        return has_freed


@contextmanager
def loaded(sources: Mapping[str, str], options: Mapping[str, Any]) -> Iterator[Bundles]:
    """Loads each bundle with the `options` of `load`, whose `memory` is for all together. Every rank calls this."""
    own_options = {name: dict(options) for name in sources}
    keeps_weights = len(sources) == 1 or not _has_processes_that_share_a_gpu(options)
    if len(sources) > 1 and keeps_weights and options["memory"] is not None:
        keeps_weights = _divide_the_budget(sources, own_options, options["memory"])
    if not keeps_weights:
        log.info("only the bundle that works holds its weights, so each change of bundle loads them again")

    threads, vaes = torch.get_num_threads(), {}
    with ExitStack() as stack:
        for name, source in sources.items():
            if torch.get_num_threads() != threads:  # ranks on the CPU divide them, and must not do so twice
                torch.set_num_threads(threads)
            vaes[name] = stack.enter_context(load(source, **own_options[name]))
        yield Bundles(vaes, keeps_weights)


def _has_processes_that_share_a_gpu(options: Mapping[str, Any]) -> bool:
    """With `gpus`, each bundle starts its own ranks. One that keeps its weights also keeps torch's idle blocks."""
    return (options.get("gpus") or 1) > 1 and resolve_device(options["device"]).type == "cuda"


def _divide_the_budget(sources: Mapping[str, str], options: dict[str, dict[str, Any]], budget: int) -> bool:
    """Leaves each bundle the budget less the others' weights, and returns True, unless the weights take too much."""
    weights = {}
    for name, source in sources.items():
        backend = _backend_for(Bundle(source), options[name])
        options[name]["backend"], weights[name] = backend.name, _most_weight_bytes(backend)
    total = sum(weights.values())
    log.info("the bundles' weights take %s of the budget of %s", format_bytes(total), format_bytes(budget))
    if total > _SHARE_FOR_WEIGHTS * budget:
        return False
    for name, own in weights.items():
        options[name]["memory"] = budget - (total - own)
    return True


def _backend_for(bundle: Bundle, options: Mapping[str, Any]) -> Backend:
    """Opens the backend that `load` would. That loads no weights."""
    group = options.get("group")
    device = resolve_device(options["device"], group)
    tuned = kept_choices(bundle, device)
    if (options.get("gpus") or 1) > 1 or (group is not None and group.size() > 1):
        tuned = tuned.for_several_ranks()
    cuda_graphs = bool(options["cuda_graphs"])
    return open_backend(options["backend"], bundle, device, options["compile"], cuda_graphs, options["memory"], tuned)


def _most_weight_bytes(backend: Backend) -> int:
    """Returns what a backend holds once it has loaded every stage that it can run."""
    parts, footprint = backend.bundle.manifest.parts, backend.footprint
    pieces: dict[Hashable, int] = {}
    if not backend.needs_engines:
        for part in parts.values():
            programs = part.all_programs if footprint.takes_long_chunks else part.programs
            for stage in part.stages_of([*programs, *part.for_stills().programs]).values():
                pieces |= footprint.weights(stage)
        return sum(pieces.values())
    for build in read_builds(backend.bundle, backend.name):  # each has engines of its own
        for name, part in parts.items():
            for key in build.engines.get(name, {}).keys() & part.stages.keys():
                weights = footprint.weights(part.stages[key])
                pieces |= {(piece, build.limits[name]): nbytes for piece, nbytes in weights.items()}
    return sum(pieces.values())
