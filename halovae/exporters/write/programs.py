"""Traces a part chunk after chunk, until its state settles, and cuts each trace into a program of stages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from halovae.bundle.manifest import Axis, Exchange, Halo, Layout, Part, Program, Run, Stage
from halovae.bundle.operators import Prologue
from halovae.bundle.traits import PartName
from halovae.exporters.ir.cost import multiplications
from halovae.exporters.ir.dims import BATCH, COLUMNS, ROWS, as_size, dim
from halovae.exporters.ir.graph import Graph, Node, Value, needed_nodes
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.lowerings.table import lowerings
from halovae.exporters.trace.refusals import UnsupportedLayerError, naming_layers
from halovae.exporters.trace.tracer import Options, Segment, Traced, Tracer
from halovae.exporters.write.stages import write_stage
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import State

_WARM_UP_PROGRAMS = ("first", "second", "third")


@dataclass
class Trace:
    segments: list[Segment]
    frames: tuple[int, int]
    input: Value
    output: Value
    mask: Value
    caches_in: dict[str, Value]
    caches_out: dict[str, Value]
    clamp: tuple[float, float] | None


def export_part(
    model: Autoencoder,
    part: PartName,
    store: WeightStore,
    dtype: torch.dtype,
    layout: Layout,
    rewrites: frozenset[str],
    axis: Axis,
    whole: bool,
) -> Part:
    tiled = model.traits.tiling is not None
    options = Options(
        rewrites,
        lowerings(rewrites),
        axis=2 if axis == "height" else 3,
        banded=not (whole or tiled),
        whole=whole,
        chunked=model.traits.is_causal(part),
    )
    blank = Graph(store, dtype, batch=BATCH if tiled else 1, planar=layout == "planar" and not tiled)
    traces = list(_traces(model, part, blank, options))
    names = [*_WARM_UP_PROGRAMS[: len(traces) - 1], "steady"] if len(traces) > 1 else ["single"]
    stages: dict[str, Stage] = {}
    programs = tuple(_program(name, trace, store, stages) for name, trace in zip(names, traces, strict=True))

    with torch.device("meta"):
        hollow = type(model)(model.config)
    plain = replace(options, rewrites=frozenset(), lowerings=lowerings(frozenset()))
    *_, last = _traces(hollow, part, replace(blank, store=WeightStore(None)), plain)
    nodes = [node for segment in last.segments for node in segment.nodes]
    min_side = 1 + any(isinstance(node.operator, Prologue) and node.operator.edge == "reflect" for node in nodes)
    return Part(programs, stages, options.banded, min_side, traces[0].clamp, as_size(multiplications(nodes, "Conv")))


def _traces(model: Autoencoder, part: PartName, blank: Graph, options: Options) -> Iterator[Trace]:
    """One trace per chunk, up to the first that leaves the kind of state that it found."""
    traits = model.traits
    frames = traits.chunk_frames(part, 0)
    trace, state = _trace(model, part, replace(blank, nodes=[]), options, frames, None)
    yield trace
    if not options.chunked:
        return
    for chunk in range(1, 1 + len(_WARM_UP_PROGRAMS)):
        frames = traits.chunk_frames(part, chunk)
        trace, state = _trace(model, part, replace(blank, nodes=[]), options, frames, state)
        yield trace
        before, after = ({key: v.shape for key, v in side.items()} for side in (trace.caches_in, trace.caches_out))
        if before == after:
            return
    unsettled = min(key for key in before | after if before.get(key) != after.get(key))
    raise UnsupportedLayerError(
        f"{part}.{unsettled}".rstrip("."),
        f"its state still changes shape after {1 + len(_WARM_UP_PROGRAMS)} chunks; state may not grow with the clip",
    )


def _trace(
    model: Autoencoder, part: PartName, graph: Graph, options: Options, frames: int, state: State
) -> tuple[Trace, State]:
    tracer = Tracer(graph, options)
    channels, scale = model.traits.input_channels(part), model.traits.input_scale(part)
    graph.source = Value(graph.dtype, (dim(frames * graph.batch), channels, scale * ROWS, scale * COLUMNS))
    caches_in: dict[str, Value] = {}
    caches_out: dict[str, Value] = {}

    def placeholder(key: str, cache: Traced) -> Traced:
        caches_in[key] = Value(cache.value.dtype, cache.value.shape)
        return tracer.clip(caches_in[key])

    x: Any = tracer.clip(graph.source)
    with torch.no_grad(), naming_layers(model, graph, part):
        y: Any
        y, state = model.run_chunk(part, x, _map(state, placeholder))
    clamp = y.pending.clamp or None
    if not options.whole:  # the runtime clamps, once it has looked for NaN and infinity
        y = replace(y, pending=structs.replace(y.pending, clamp=()))
    output = graph.cast(tracer.settle(y), graph.dtype)
    _map(state, lambda key, cache: caches_out.setdefault(key, tracer.settle(cache)))
    counts = (frames, y.shape[2])
    return Trace(tracer.segments, counts, graph.source, output, tracer.mask, caches_in, caches_out, clamp), state


def _map(state: State, function: Any, key: str = "") -> State:
    if isinstance(state, dict):
        return {name: _map(inner, function, f"{key}.{name}" if key else name) for name, inner in state.items()}
    return None if state is None else function(key, state)


def _exchanged(segment: Segment) -> list[tuple[Value, Value]]:
    return [*((halo[0], halo[1]) for halo in segment.halos), *segment.moments, *segment.gathers]


def _own_caches(trace: Trace) -> dict[str, Value]:
    """Each cache as an output that nothing else reads, so that it can be written straight into its bank."""
    segments = trace.segments
    caches: dict[str, Value] = {}
    for key, value in trace.caches_out.items():
        home = next(s for s in segments if any(value in n.outputs or value in n.inputs for n in s.nodes))
        made_here = any(value in node.outputs for node in home.nodes)
        read_elsewhere = any(value in node.inputs for s in segments if s is not home for node in s.nodes)
        sent = any(value is source for segment in segments for source, _ in _exchanged(segment))
        if not made_here or read_elsewhere or sent or value is trace.output or value in caches.values():
            home.nodes.append(Node("Identity", [value], [Value(value.dtype, value.shape)], {}, ""))
            value = home.nodes[-1].output
        caches[key] = value
    return caches


def _program(name: str, trace: Trace, store: WeightStore, stages: dict[str, Stage]) -> Program:
    caches_out = _own_caches(trace)
    names: dict[Value, str] = {}

    def named(value: Value) -> str:
        return names.setdefault(value, f"t{len(names)}")

    # From the end backwards, keeping only what a later step needs.
    wanted = {trace.output, *caches_out.values()}
    steps: list[Run | Exchange] = []
    for segment in reversed(trace.segments):
        if pairs := _exchanged(segment):
            wanted.update(source for source, _ in pairs)
            halos = tuple(Halo(named(a), named(b), before, edge) for a, b, before, edge in segment.halos)
            moments, gathers = ({named(a): named(b) for a, b in side} for side in (segment.moments, segment.gathers))
            steps.append(Exchange(halos, moments, gathers))
        outputs = [value for node in segment.nodes for value in node.outputs if value in wanted]
        if nodes := needed_nodes(segment.nodes, outputs):
            inner = {value for node in nodes for value in node.outputs}
            inputs = list(dict.fromkeys(v for node in nodes for v in node.inputs if not v.weight and v not in inner))
            wanted.update(inputs)
            key, stage = write_stage(store, nodes, inputs, outputs, segment.sliced)
            stages[key] = stage
            steps.append(Run(key, tuple(map(named, inputs)), tuple(map(named, outputs))))
    return Program(
        name,
        trace.frames,
        named(trace.input),
        named(trace.output),
        tensors={name: value.spec for value, name in names.items()},
        steps=tuple(reversed(steps)),
        caches_in={key: names[value] for key, value in trace.caches_in.items()},
        caches_out={key: names[value] for key, value in caches_out.items()},
        mask=names.get(trace.mask),
        probes={name: value.layer for value, name in names.items() if value.layer and value not in caches_out.values()},
    )
