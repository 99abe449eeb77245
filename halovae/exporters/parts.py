"""Exports a model's encoder or decoder: traces its chunks, and writes a program for each."""

from dataclasses import replace

import torch

from halovae.bundle.manifest import Part, Program, Stage
from halovae.bundle.operators import Prologue
from halovae.bundle.traits import PartName
from halovae.exporters.ir.cost import multiplications
from halovae.exporters.ir.dims import BATCH, COLUMNS, ROWS, spelled
from halovae.exporters.ir.graph import Graph, Node
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.options import ExportOptions
from halovae.exporters.rewrites import winograd
from halovae.exporters.rewrites.table import lowerings_with
from halovae.exporters.scaling import scaled
from halovae.exporters.trace.chunks import TracedChunks, trace_chunks
from halovae.exporters.trace.refusals import UnsupportedLayerError
from halovae.exporters.trace.tracer import COLUMN_AXIS, ROW_AXIS, TraceOptions
from halovae.exporters.write.programs import write_program
from halovae.models.nn.autoencoder import Autoencoder

_LONG_CHUNKS = (2, 4)  # in latent frames; with four, even the layers at the latents' rate get F(4,3)


def export_part(model: Autoencoder, part: PartName, store: WeightStore, options: ExportOptions) -> Part:
    precision = options.parts[part]
    model = scaled(model, precision.scales)
    # A model that is defined on tiles of space runs a batch of them at once, and never divides one into bands.
    is_tiled = model.traits.tiling is not None
    banded = not options.uncut and not is_tiled
    # A planar graph mixes frames by reshapes that cost nothing, and a batch between the frames would make them copies.
    planar = options.layout_of(part) == "planar" and not is_tiled
    delayed = part == "decoder" and model.traits.is_causal(part) and model.looks_ahead(part)
    holds_one_clip = delayed or model.traits.max_latent_frames is not None  # in its delay line, or in its stores
    takes_batches = is_tiled or (banded and not planar and not holds_one_clip)
    has_long_chunks = banded and not planar and winograd.FOUR_FRAMES.name in options.rewrites
    blank = Graph(store, getattr(torch, precision.dtype), batch=BATCH if takes_batches else 1, planar=planar)
    trace_options = TraceOptions(
        lowerings_with(options.rewrites),
        band_axis=ROW_AXIS if options.axis == "height" else COLUMN_AXIS,
        banded=banded,
        uncut=options.uncut,
        chunked=model.traits.is_causal(part),
        delayed=delayed,
        batched_stills=banded and model.traits.max_latent_frames is None,
        long_chunks=_LONG_CHUNKS if has_long_chunks else (),
    )
    chunks = trace_chunks(model, part, blank, trace_options)
    first_chunk = next(iter(chunks.in_order.values()))
    _check_against_traits(model, part, chunks)
    programs: dict[str, Program] = {}
    stages: dict[str, Stage] = {}
    of_stills = {} if chunks.still is None else {"still": chunks.still}
    for name, chunk in (chunks.in_order | chunks.long | of_stills).items():
        programs[name], its_stages = write_program(name, chunk, store)
        stages |= its_stages

    plain_nodes = _nodes_without_rewrites(model, part, blank, trace_options)
    reflects = any(isinstance(node.operator, Prologue) and node.operator.edge == "reflect" for node in plain_nodes)
    return Part(
        programs=tuple(programs[name] for name in chunks.in_order),
        stages=stages,
        banded=trace_options.banded,
        min_side=2 if reflects else 1,
        clamp=first_chunk.clamp,
        plain_multiplications=spelled(multiplications(plain_nodes, "Conv")),
        long_programs=tuple(programs[name] for name in chunks.long),
        delay=first_chunk.delay,
        still=programs.get("still"),
        second_alone_below=model.second_alone_below if part == "decoder" else 0,
        input_scales={layer: scales.input for layer, scales in precision.scales.items() if scales.input != 1},
    )


def _check_against_traits(model: Autoencoder, part: PartName, chunks: TracedChunks) -> None:
    """Refuses a part that does not make what its traits say. The runtime sizes its buffers by them."""
    traits = model.traits
    scale = traits.output_scale(part)
    for index, chunk in enumerate(chunks.in_order.values()):
        if chunk.stores and traits.max_latent_frames is None:
            raise UnsupportedLayerError(part, "it keeps every frame, so its traits must state `max_latent_frames`")
        if traits.windows is not None:
            frames = chunk.output_frames  # which are cut and blended later
        elif part == "encoder" or (index == 0 and chunk.delay == 0):
            frames = 1
        else:
            frames = traits.time_stride or 1
        expected = (traits.output_channels(part), frames, scale * ROWS, scale * COLUMNS)
        _, channels, rows, columns = chunk.output.shape
        found = (channels, chunk.output_frames, rows, columns)
        if found != expected:
            raise UnsupportedLayerError(
                part,
                f"by its traits, chunk {index} must give (channels, frames, rows, columns) = {expected}, found {found}",
            )


def _nodes_without_rewrites(model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions) -> list[Node]:
    """Returns the operators that the last program would have with no rewrites. No weight is read or written."""
    with torch.device("meta"):
        weightless = type(model)(model.config)
    counting_graph = replace(blank, store=WeightStore(root=None))
    plain_options = replace(options, lowerings=lowerings_with(rewrites=()), long_chunks=())
    chunks = trace_chunks(weightless, part, counting_graph, plain_options)
    last_chunk = list(chunks.in_order.values())[-1]
    return [node for stage in last_chunk.stages for node in stage.nodes]
