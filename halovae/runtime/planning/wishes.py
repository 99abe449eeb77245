"""The ways to do more of a request at once: several items of a batch, and several latent frames in a chunk."""

from dataclasses import replace

from halovae.bundle.manifest import Manifest
from halovae.runtime.planning.plan import PlanRequest

ANY_LENGTH = 2**31


def wishes_for(
    manifest: Manifest, request: PlanRequest, longest: int = ANY_LENGTH, most_items: int = 1, most_pixels: int = 0
) -> list[PlanRequest]:
    """Returns the request with more items or longer chunks, the best first.

    A batch saves launches, which matters only for small chunks. So the chunk of a batch has at most `most_pixels`.
    """
    part, traits, geometry = manifest.parts[request.part], manifest.traits, request.geometry
    lengths = [1]
    if request.footprint.takes_long_chunks and not request.still:
        lengths += [part.length(program) for program in part.long_programs if part.length(program) <= longest]
    lengths.reverse()

    frames = 1 if request.still else traits.time_stride or 1
    pixels = frames * geometry.full * geometry.across * traits.stride**2  # of one item in one step
    items = min(most_items, most_pixels // pixels)
    if request.limits is not None:
        items = min(items, request.limits.batch)
    if not all(program.takes_batches for program in request.programs(manifest)):
        items = 1

    wishes = []
    while items > 1:
        batched = replace(request, geometry=replace(geometry, batch=items))
        wishes += [
            replace(batched, chunk_length=length) for length in lengths if items * length * pixels <= most_pixels
        ]
        items //= 2
    return wishes + [replace(request, chunk_length=length) for length in lengths if length > 1]
