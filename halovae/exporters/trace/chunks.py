"""Traces a model's encoder or decoder chunk after chunk, until the shapes of its state stop changing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import nn

from halovae.bundle.traits import PartName, Traits
from halovae.errors import CheckpointError
from halovae.exporters.ir.dims import BATCH, COLUMNS, ROWS, dim, resized
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.trace.tracer import Traced, TraceOptions, Tracer
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import State

_CHUNK_NAMES = ("first", "second", "third", "fourth")  # the one whose state keeps its shape is "steady" instead


@dataclass
class TracedChunk:
    """One chunk's work. A cache is one tensor of the model's state, and is named by its path in that state."""

    tracer: Tracer  # with the stages, and the mask, numbers and stores that they read
    input_frames: int
    result: Traced  # as the model returned it
    input: Value
    output: Value
    caches_in: dict[str, Value]
    caches_out: dict[str, Value]
    clamp: tuple[float, float] | None  # the bounds, if the model's last step is a clamp
    delay: int = 0  # the frames of output that come before the clip's first


class TracedChunks(NamedTuple):
    """A part's chunks, by the names of their programs."""

    in_order: dict[str, TracedChunk]  # as a clip starts; the last serves all later chunks too
    long: dict[str, TracedChunk]  # each does the work of several of that last one
    still: TracedChunk | None = None  # of a delay line
    openings: dict[str, TracedChunk] = {}  # of a model that is defined on segments: the other lengths, with no past


def trace_chunks(model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions) -> TracedChunks:
    """Traces each chunk into a copy of the graph `blank`."""

    def trace(blank: Graph, index: int, past: State, length: int = 1) -> tuple[TracedChunk, State]:
        graph = graph_for_chunk(model.traits, part, blank, length * model.traits.chunk_frames(part, index))
        return trace_chunk(model, part, Tracer(graph, options, latent_frames=length), past)

    chunk, state = trace(replace(blank, batch=BATCH, planar=False) if options.batched_stills else blank, 0, past=None)
    if not options.chunked:
        return TracedChunks({"single": chunk}, long={})

    chunks = {_CHUNK_NAMES[0]: chunk}
    for index, name in enumerate(_CHUNK_NAMES[1:], start=1):
        chunk, state = trace(blank, index, state)
        changed = caches_that_change_shape(chunk)
        if not changed:
            long = {f"steady-{length}": trace(blank, index, state, length)[0] for length in options.long_chunks}
            return TracedChunks(chunks | {"steady": chunk}, long)
        chunks[name] = chunk
    raise UnsupportedLayerError(
        f"{part}.{min(changed)}".rstrip("."),  # a state that is a bare tensor has an empty path
        f"its state still changes shape after {len(chunks)} chunks; only CausalAttention's may grow with the clip",
    )


def caches_that_change_shape(chunk: TracedChunk) -> list[str]:
    before = {path: value.shape for path, value in chunk.caches_in.items()}
    after = {path: value.shape for path, value in chunk.caches_out.items()}
    return [path for path in before | after if before.get(path) != after.get(path)]


def graph_for_chunk(traits: Traits, part: PartName, blank: Graph, frames: int) -> Graph:
    """Returns an empty copy of `blank`, whose source is this many frames of the part's input."""
    scale = traits.input_scale(part)
    source = Value(blank.dtype, (dim(frames * blank.batch), traits.input_channels(part), scale * ROWS, scale * COLUMNS))
    return replace(blank, nodes=[], source=source)


def trace_chunk(model: Autoencoder, part: PartName, tracer: Tracer, past: State) -> tuple[TracedChunk, State]:
    """Runs the part on the source of the tracer's graph, and returns the chunk's work and the model's new state."""
    graph, source = tracer.graph, tracer.graph.source
    assert source is not None
    caches_in: dict[str, Value] = {}
    caches_out: dict[str, Value] = {}

    def as_input(path: str, cache: Traced) -> Traced:
        shape = resized(cache.value.shape, 0, cache.frame_count * graph.batch)  # the chunk before may take batches
        caches_in[path] = Value(cache.value.dtype, shape)
        return tracer.as_frames(caches_in[path])

    def as_output(path: str, cache: Traced) -> None:
        caches_out[path] = tracer.apply_pending(cache)

    # The model's signatures say Tensor, and it gets and returns stand-ins.
    x: Any = tracer.as_input(source)
    y: Any
    with torch.no_grad(), _naming_layers(model, graph, part):
        if part == "decoder" and model.traits.takes_timestep:
            timestep: Any = tracer.as_tokens(tracer.number("timestep"))
            y, state = model.decode_chunk_at(timestep, x, _map_caches(past, as_input))
        else:
            y, state = model.run_chunk(part, x, _map_caches(past, as_input))
        tracer.check_unchanged(y)
        _map_caches(state, lambda path, cache: tracer.check_unchanged(cache))

    clamp = y.pending.clamp or None
    unclamped = replace(y, pending=structs.replace(y.pending, clamp=()))
    output = graph.cast(tracer.apply_pending(unclamped), graph.dtype)
    if clamp is not None and tracer.options.uncut:  # otherwise the runtime clamps, once it has looked for NaN
        output = _clamped_if_finite(graph, output, clamp)
    _map_caches(state, as_output)
    return TracedChunk(tracer, graph.frame_count(source), y, source, output, caches_in, caches_out, clamp), state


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


class UnsupportedLayerError(CheckpointError, NotImplementedError):
    """A layer does something that the exporter has no exact lowering for."""

    def __init__(self, layer: str, reason: object) -> None:
        super().__init__(f"cannot export {layer}: {reason}")


@contextmanager
def _naming_layers(model: nn.Module, graph: Graph, part: str) -> Iterator[None]:
    """Keeps `graph.layer` at the name of the module that is running, and puts that name into any refusal."""
    names = {module: name for name, module in model.named_modules()}
    callers: list[str] = []

    def enter(module: nn.Module, args: object) -> None:
        callers.append(graph.layer)
        graph.layer = names[module]

    def leave(module: nn.Module, args: object, result: object) -> None:
        graph.layer = callers.pop()

    graph.layer = part
    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        try:
            yield
        # A stand-in lacks most of a tensor's methods and operators, a lowering lacks most of its function's options,
        # and a graph raises ValueError for sizes that do not fit.
        except (NotImplementedError, AttributeError, TypeError, ValueError) as error:
            raise UnsupportedLayerError(graph.layer, error) from error
