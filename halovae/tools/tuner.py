"""`halovae bench --tune`: times the alternatives on this card, and keeps the fastest that give the right result.

Within each backend it changes one choice at a time, and keeps a change that is clearly faster. The reference is the
torch backend with its defaults, which runs the definitions of the bundle's operators.
"""

import logging
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import torch
from msgspec import structs, to_builtins
from torch import Tensor

from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, InputError, MemoryLimitError, NonFiniteError
from halovae.runtime.backends.choice import WITH_CUDA_GRAPHS
from halovae.runtime.backends.names import TORCH
from halovae.runtime.backends.tuning import (
    UNTUNED,
    BlockShape,
    Threads,
    TunedChoices,
    Tuning,
    keep_choices,
    kept_choices,
)
from halovae.runtime.ranks.protocol import Link
from halovae.runtime.ranks.transport import Transport
from halovae.runtime.request import Runtime
from halovae.runtime.vae import VAE, LoadOptions, open_runtime
from halovae.tools import measuring
from halovae.tools.measuring import Workload, judge, run_part, seconds, title_of_workload

log = logging.getLogger("halovae")

_REPEATS = 3
_LEAST_GAIN = 0.01  # of the time; a smaller one may be noise


@dataclass
class _TunedRun:
    """A backend with one tuning, and what came of it."""

    backend: str
    tuning: Tuning
    seconds: float | None = None  # of all parts together; None if it is refused
    refusal: str | None = None
    # What it ran with, stated in full. The alternatives start from these.
    widths: dict[str, bool] = field(default_factory=dict)
    blocks: dict[str, BlockShape] = field(default_factory=dict)
    chunk_length: int = 1
    can_be_graphs: bool = False

    def is_faster_than(self, other: "_TunedRun") -> bool:
        return self.seconds is not None and (other.seconds is None or self.seconds < (1 - _LEAST_GAIN) * other.seconds)

    def __str__(self) -> str:
        outcome = f"{self.seconds:.3f} s" if self.refusal is None else self.refusal
        return f"{self.backend} with {self.tuning}: {outcome}"


_Change = Callable[[Tuning], Tuning]


def _other_widths(best: _TunedRun) -> Iterator[_Change]:
    for widths, is_on in best.widths.items():
        yield partial(_with_entry, "spatial_winograd", widths, not is_on)


def _other_blocks(best: _TunedRun) -> Iterator[_Change]:
    for kernel, own in best.blocks.items():
        for shape in (*map(BlockShape, get_args(Threads)), BlockShape(own.threads, growth=2)):
            if shape != own:
                yield partial(_with_entry, "blocks", kernel, shape)


def _shorter_chunks(best: _TunedRun) -> Iterator[_Change]:
    for length in (2, 1):
        if length < best.chunk_length:
            yield partial(structs.replace, longest_chunk=length)


def _with_graphs(best: _TunedRun) -> Iterator[_Change]:
    if best.can_be_graphs:
        yield partial(structs.replace, cuda_graphs=True)


def _with_entry(table: str, key: str, value: object, tuning: Tuning) -> Tuning:
    return structs.replace(tuning, **{table: {**getattr(tuning, table), key: value}})


# In this order, since the widths decide which kernels run.
_ALTERNATIVES = (_other_widths, _other_blocks, _shorter_chunks, _with_graphs)


class _Tuner:
    """Tries tunings on one workload. Making one computes the reference."""

    def __init__(self, bundle: Bundle, device: torch.device, workload: Workload, options: LoadOptions) -> None:
        self._bundle, self._device, self._options = bundle, device, options
        self._inputs = {part: workload.input(part) for part in bundle.manifest.parts}
        self._expected: dict[PartName, Tensor] = {}
        self.trials: list[_TunedRun] = []
        with VAE(self._open(TORCH, UNTUNED)) as vae:
            for part, x in self._inputs.items():
                self._expected[part] = run_part(vae, part, x, torch.device("cpu"))
                vae.release()

    def best_of(self, backend: str) -> _TunedRun:
        best = self._tried(backend, UNTUNED)
        if best.refusal is not None:
            return best
        for alternatives in _ALTERNATIVES:
            for change in list(alternatives(best)):
                trial = self._tried(backend, change(best.tuning))
                # A card's speed drifts as it warms up, so the best so far gets another turn before it is replaced.
                if trial.is_faster_than(best) and trial.is_faster_than(self._tried(backend, best.tuning)):
                    best = trial
        return best

    def _tried(self, backend: str, tuning: Tuning) -> _TunedRun:
        trial = _TunedRun(backend, tuning)
        try:
            runtime = self._open(backend, tuning)  # this checks the kernels, with their tuned blocks
            with VAE(runtime) as vae:
                self._measure(trial, vae)
            trial.widths = runtime.executor.backend.tunable_widths()
            trial.blocks = runtime.executor.backend.tunable_blocks()
        except (BackendError, MemoryLimitError, NonFiniteError) as error:
            trial.seconds, trial.refusal = None, str(error)
        trial.can_be_graphs = self._device.type == "cuda" and backend in WITH_CUDA_GRAPHS
        log.info("%s", trial)
        self.trials.append(trial)
        return trial

    def _measure(self, trial: _TunedRun, vae: VAE) -> None:
        total = 0.0
        for part, x in self._inputs.items():
            run = partial(run_part, vae, part, x.to(self._device))
            run()
            total += statistics.median(seconds(run, self._device) for _ in range(_REPEATS))
            error, is_right = judge(self._bundle, part, run().cpu(), self._expected[part])  # warm, as graphs replay
            if not is_right:
                trial.refusal = f"its {part} is wrong: it is off the definition by {error:.1e}"
                return
            assert vae.last_plan is not None
            trial.chunk_length = max(trial.chunk_length, vae.last_plan.chunk_length)
            vae.release()
        trial.seconds = total

    def _open(self, backend: str, tuning: Tuning) -> Runtime:
        link, choices = Link(Transport(None, self._device, timeout=1)), TunedChoices(by_backend={backend: tuning})
        return open_runtime(self._bundle, link, structs.replace(self._options, backend=backend), choices)


def tune(
    path: str | os.PathLike[str], size: tuple[int, int] | None, frames: int | None, **given: Any
) -> dict[str, Any]:
    """Tunes each backend that is ready, or the `backend` given, and keeps the choices. It takes `load`'s options."""
    if given.get("compile") or given.get("cuda_graphs") is not None:
        raise InputError("--tune chooses whether to use CUDA graphs, and does not tune --compile; leave those out")
    bundle, device = Bundle(path), measuring.device_of_contest(given)
    options = LoadOptions(given.get("backend"), given.get("tiles"), given.get("memory"), "exact", "all", False, None)
    workload = Workload(bundle.manifest, device, size, frames)
    tuner = _Tuner(bundle, device, workload, options.checked())

    results = [tuner.best_of(backend) for backend in measuring.contestants(device, given)]
    fastest = results[0]
    for result in results:
        if result.is_faster_than(fastest):
            fastest = result
    if fastest.refusal is not None:
        raise measuring.none_could_run(bundle, device, {result.backend: str(result.refusal) for result in results})

    by_backend = {result.backend: result.tuning for result in results if result.refusal is None}
    choices = TunedChoices(fastest.backend, by_backend)
    if options.backend is not None:
        earlier = kept_choices(bundle, device)
        choices = TunedChoices(earlier.fastest, earlier.by_backend | by_backend)
    return {
        **workload.describe(),
        "trials": [_described(trial) for trial in tuner.trials],
        "best": [_described(result) for result in results],
        "fastest": fastest.backend,
        "record": str(keep_choices(bundle, device, choices)),
    }


def _described(trial: _TunedRun) -> dict[str, Any]:
    return {
        "backend": trial.backend,
        "tuning": to_builtins(trial.tuning),
        "seconds": trial.seconds,
        "refusal": trial.refusal,
        "summary": str(trial),
    }


def render(figures: dict[str, Any]) -> str:
    lines = [f"{title_of_workload(figures)}, on {figures['hardware']}"]
    lines += [f"  {best['summary']}" for best in figures["best"]]
    lines.append(f"{figures['fastest']} is the fastest; later loads take these choices from {figures['record']}")
    return "\n".join(lines)
