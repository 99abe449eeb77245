"""Traces a model's encoder or decoder chunk after chunk, until the shapes of its state stop changing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from msgspec import structs

from halovae.bundle.manifest import NumberName
from halovae.bundle.traits import PartName
from halovae.exporters.ir.dims import BATCH, COLUMNS, ROWS, Shape, dim, resized
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.trace.delay_line import DelayTracer
from halovae.exporters.trace.refusals import UnsupportedLayerError, naming_layers
from halovae.exporters.trace.stages import TracedStage
from halovae.exporters.trace.tracer import Lag, Traced, TraceOptions, Tracer
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import State

_WARM_UP_NAMES = ("first", "second", "third")  # of the programs that may come before the steady one
_MAX_CHUNKS = len(_WARM_UP_NAMES) + 1


@dataclass
class TracedChunk:
    """One chunk's work. A cache is one tensor of the model's state, and is named by its path in that state."""

    stages: list[TracedStage]
    input_frames: int
    output_frames: int
    input: Value
    output: Value
    mask: Value
    caches_in: dict[str, Value]
    caches_out: dict[str, Value]
    clamp: tuple[float, float] | None  # the bounds, if the model's last step is a clamp
    numbers: dict[NumberName, Value]
    stores: dict[str, Value]
    delay: int  # the frames of output that come before the clip's first


class TracedChunks(NamedTuple):
    """A part's chunks, by the names of their programs."""

    in_order: dict[str, TracedChunk]  # as a clip starts; the last serves all later chunks too
    long: dict[str, TracedChunk]  # each does the work of several of that last one
    still: TracedChunk | None = None  # of a delay line


def trace_chunks(model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions) -> TracedChunks:
    """Traces each chunk into a copy of the graph `blank`."""
    traits = model.traits
    first_blank = replace(blank, batch=BATCH, planar=False) if options.batched_stills else blank
    if options.delayed:
        return _trace_delay_line(model, part, blank, first_blank, options)

    chunk, state = _trace_chunk(model, part, first_blank, options, traits.chunk_frames(part, 0), past=None)
    if not options.chunked:
        return TracedChunks({"single": chunk}, long={})

    chunks = {_WARM_UP_NAMES[0]: chunk}
    for index in range(1, _MAX_CHUNKS):
        chunk, state = _trace_chunk(model, part, blank, options, traits.chunk_frames(part, index), state)
        changed = _caches_that_change_shape(chunk)
        if not changed:
            long = {}
            for length in options.long_chunks:
                frames = length * chunk.input_frames
                long[f"steady-{length}"], _ = _trace_chunk(model, part, blank, options, frames, state)
            return TracedChunks(chunks | {"steady": chunk}, long)
        if index < len(_WARM_UP_NAMES):
            chunks[_WARM_UP_NAMES[index]] = chunk
    raise UnsupportedLayerError(
        f"{part}.{min(changed)}".rstrip("."),  # a state that is a bare tensor has an empty path
        f"its state still changes shape after {_MAX_CHUNKS} chunks; only CausalAttention's may grow with the clip",
    )


def _trace_delay_line(
    model: Autoencoder, part: PartName, blank: Graph, still_blank: Graph, options: TraceOptions
) -> TracedChunks:
    def of_length(length: int) -> TracedChunk:
        return _trace_chunk(model, part, blank, options, length, past=None)[0]

    steady, long = of_length(1), {f"steady-{length}": of_length(length) for length in options.long_chunks}
    still = None
    if not options.uncut:
        still, _ = _trace_chunk(model, part, still_blank, replace(options, chunked=False, delayed=False), 1, past=None)
    return TracedChunks({"steady": steady}, long, still)


def _caches_that_change_shape(chunk: TracedChunk) -> list[str]:
    before: dict[str, Shape] = {path: value.shape for path, value in chunk.caches_in.items()}
    after: dict[str, Shape] = {path: value.shape for path, value in chunk.caches_out.items()}
    return [path for path in before | after if before.get(path) != after.get(path)]


def _trace_chunk(
    model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions, frames: int, past: State
) -> tuple[TracedChunk, State]:
    traits = model.traits
    scale = traits.input_scale(part)
    source = Value(blank.dtype, (dim(frames * blank.batch), traits.input_channels(part), scale * ROWS, scale * COLUMNS))
    graph = replace(blank, nodes=[], source=source)
    if options.delayed:
        tracer: Tracer = DelayTracer(graph, options, latent_frames=frames)
    else:
        frames_per_latent = traits.chunk_frames(part, 0 if past is None else 1)
        tracer = Tracer(graph, options, latent_frames=frames // frames_per_latent)
    caches_in: dict[str, Value] = {}
    caches_out: dict[str, Value] = {}

    def as_input(path: str, cache: Traced) -> Traced:
        shape = resized(cache.value.shape, 0, cache.frame_count * graph.batch)  # the chunk before may take batches
        caches_in[path] = Value(cache.value.dtype, shape)
        return tracer.as_frames(caches_in[path])

    def as_output(path: str, cache: Traced) -> None:
        caches_out[path] = tracer.apply_pending(cache)

    # The model's signatures say Tensor, and it gets and returns stand-ins.
    x: Any = replace(tracer.as_frames(source), lag=Lag() if options.delayed else None)
    y: Any
    with torch.no_grad(), naming_layers(model, graph, part):
        if part == "decoder" and traits.takes_timestep:
            timestep: Any = tracer.as_tokens(tracer.number("timestep"))
            y, state = model.decode_chunk_at(timestep, x, _map_caches(past, as_input))
        else:
            y, state = model.run_chunk(part, x, _map_caches(past, as_input))
        tracer.in_place.check_unchanged(y)
        _map_caches(state, lambda path, cache: tracer.in_place.check_unchanged(cache))

    clamp = y.pending.clamp if y.pending.clamp else None
    unclamped = replace(y, pending=structs.replace(y.pending, clamp=()))
    output = graph.cast(tracer.apply_pending(unclamped), graph.dtype)
    if clamp is not None and options.uncut:  # otherwise the runtime clamps, once it has looked for NaN and infinity
        output = _clamped_if_finite(graph, output, clamp)
    _map_caches(state, as_output)
    if isinstance(tracer, DelayTracer):
        if caches_out or y.lag is None or y.lag.first != y.lag.last:
            raise UnsupportedLayerError(
                part, "it looks ahead, so it may keep no state of its own, and must make one frame of a clip's first"
            )
        tracer.set_periods()
        caches_in, caches_out = tracer.caches_in, tracer.caches_out
    chunk = TracedChunk(
        stages=tracer.stages,
        input_frames=frames,
        output_frames=y.frame_count,
        input=source,
        output=output,
        mask=tracer.mask,
        caches_in=caches_in,
        caches_out=caches_out,
        clamp=clamp,
        numbers=tracer.numbers,
        stores=tracer.stores,
        delay=0 if y.lag is None else y.lag.first,
    )
    return chunk, state


def _clamped_if_finite(graph: Graph, x: Value, bounds: tuple[float, float]) -> Value:
    """Clamps, but leaves NaN and infinity as they are, so that an overflow shows."""
    wide, largest = graph.cast(x, graph.wide), torch.finfo(x.dtype).max  # ONNX Runtime has no Clip in bfloat16
    zero_if_finite = graph.binary("Sub", wide, graph.clamp(wide, -largest, largest))
    return graph.cast(graph.binary("Add", graph.clamp(wide, *bounds), zero_if_finite), x.dtype)


def _map_caches(state: State, function: Callable[[str, Traced], Any], path: str = "") -> State:
    """Returns `state` with each cache replaced by `function(path, cache)`. A path joins the keys with dots."""
    if state is None:
        return None
    if not isinstance(state, dict):
        return function(path, state)
    prefix = f"{path}." if path else ""
    return {name: _map_caches(inner, function, f"{prefix}{name}") for name, inner in state.items()}
