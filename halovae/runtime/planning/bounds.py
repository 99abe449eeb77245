"""A lower bound of a schedule's activations, from its program alone. It spares the planner most of its schedules."""

from collections.abc import Collection, Mapping, Sequence

from halovae.bundle.manifest import Program
from halovae.runtime.planning.arrangement import Arrangement


def least_activation_bytes(
    program: Program, arrangement: Arrangement, bands: Sequence[Mapping[str, int]], growing: Collection[str]
) -> int:
    """`bands` holds each tensor's bytes for each band. Only the `growing` ones count, which have a band's lines."""
    if not bands:
        return 0
    shortest = min(bands, key=lambda band: band[program.input])
    caches = {*program.caches_in.values(), *program.caches_out.values()}
    last_reader = {name: run for run in program.runs for name in run.inputs}

    least = 0
    waiting: set[str] = set()  # the activations that one stage has made and a later one will read
    for run in program.runs:
        its_caches = [name for name in (*run.inputs, *run.outputs) if name in caches]
        read = waiting.intersection(run.inputs)
        made = {name for name in run.outputs if name in growing and name in last_reader and name not in caches}
        spent = {name for name in read if last_reader[name] is run}

        # While a band in the middle runs, the next one's inputs and the previous one's outputs are on their way.
        in_flight = 2 if len(bands) >= 3 else 1
        cache_copies = 0
        if arrangement.caches in ("copied", "host"):
            cache_copies = in_flight * _bytes(its_caches, [shortest])
        if arrangement.offload_activations:
            activations = in_flight * _bytes(read | made, [shortest])
        else:
            # The last band but one has the most new tensors beside it, and the second band the most old ones.
            edge = in_flight - 1
            late = _bytes(spent, [shortest]) + _bytes(made, bands) - edge * _most(made, bands)
            early = _bytes(made, [shortest]) + _bytes(spent, bands) - edge * _most(spent, bands)
            activations = _bytes(waiting - spent, bands) + max(late, early)
        least = max(least, cache_copies + activations)
        waiting = (waiting - spent) | made
    return least


def _bytes(names: Collection[str], bands: Sequence[Mapping[str, int]]) -> int:
    return sum(band[name] for band in bands for name in names)


def _most(names: Collection[str], bands: Sequence[Mapping[str, int]]) -> int:
    """Returns the bytes that these tensors have in the tallest band."""
    return sum(max(band[name] for band in bands) for name in names)
