"""Writes a model as a bundle: traces each part's chunks, writes a program for each, and then the manifest."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from halovae._util.files import exclusive, visible_names, writing
from halovae._util.progress import progress
from halovae._util.quantities import ceil_div
from halovae._util.version import __version__
from halovae.bundle.folder import ENGINES, MANIFEST, STAGES, write_record
from halovae.bundle.leftovers import has_only_own_stages, has_own_manifest, partial_manifests
from halovae.bundle.manifest import FORMAT, Axis, Layout, Manifest, Origin, Part, Program, Stage, layout_for
from halovae.bundle.operators import Prologue
from halovae.bundle.traits import PartName
from halovae.errors import OutputError
from halovae.exporters.delay_line import needs_delay_line, trace_delay_line
from halovae.exporters.ir.dims import BATCH, COLUMNS, ROWS, quotient, spelled
from halovae.exporters.ir.graph import Graph, Node
from halovae.exporters.ir.weights import InlineStore, WeightStore
from halovae.exporters.precision import Precision
from halovae.exporters.rewrites.table import WINOGRAD_4, lowerings_with
from halovae.exporters.scaling import scaled
from halovae.exporters.segments import trace_segments
from halovae.exporters.trace.chunks import TracedChunks, UnsupportedLayerError, trace_chunks
from halovae.exporters.trace.tracer import COLUMN_AXIS, ROW_AXIS, TraceOptions
from halovae.exporters.write import multiplications, write_program
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import built_in_families

_LONG_CHUNKS = (2, 4)  # in latent frames; with four, even the layers at the latents' rate get F(4,3)


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The choices of one export, once they have been checked."""

    parts: Mapping[PartName, Precision]  # the encoder comes first
    rewrites: tuple[str, ...]
    axis: Axis = "height"  # the one that bands divide
    uncut: bool = False  # each program is one stage, so a frame cannot be divided into bands
    layout: Layout | None = None  # None leaves it to each part's type

    def layout_of(self, part: PartName) -> Layout:
        return self.layout or layout_for(self.parts[part].dtype)


def check_destination(folder: Path) -> None:
    """Refuses any folder but an empty one, or one that holds a bundle and nothing else."""
    found = visible_names(folder)
    # A first export that was killed leaves no manifest.
    with writing(folder):
        is_bundle = has_own_manifest(folder) if MANIFEST in found else has_only_own_stages(folder)
    foreign = found - {MANIFEST, STAGES, ENGINES} if is_bundle else found
    if foreign:
        raise OutputError(f"{folder} holds files that are not a bundle's ({min(foreign)}); choose another folder")


def write_bundle(
    model: Autoencoder, store: WeightStore, options: ExportOptions, *, origin: Origin, stated_config: Mapping[str, Any]
) -> None:
    """Writes a bundle into the store's folder. The manifest keeps the checkpoint's `stated_config` for pipelines.

    Files are named by their content, so those of a bundle that is already there stay as they are. Only the manifest is
    replaced, in one step and last of all.
    """
    folder = store.root
    is_new = not folder.exists()
    with writing(folder), exclusive(folder / STAGES):
        for path in partial_manifests(folder):
            path.unlink()
        wanted: Iterable[str] = ()  # until there is a manifest
        try:
            manifest = _write_parts(model, store, options, origin, stated_config)
            wanted = manifest.files  # from here on the manifest may be in place, even after Ctrl-C
            write_record(folder / MANIFEST, manifest)
        except OutputError:
            wanted = ()
            raise
        finally:
            # Weights are written while tracing, so even a whole export has some that no program kept.
            store.discard(store.files.keys() - wanted)
            if is_new and not (folder / MANIFEST).exists():
                shutil.rmtree(folder / STAGES, ignore_errors=True)
                with suppress(OSError):  # the user has put something there meanwhile
                    folder.rmdir()


def _write_parts(
    model: Autoencoder, store: WeightStore, options: ExportOptions, origin: Origin, stated_config: Mapping[str, Any]
) -> Manifest:
    parts = {}
    with progress("export", len(options.parts), "parts") as advance:
        for part in options.parts:
            parts[part] = export_part(model, part, store, options)
            advance(1)

    last_part = list(parts)[-1]
    released: dict[str, int] = {}
    for family in [*built_in_families(), type(model)]:  # other installed families must not change the bundle
        released.update(family.released)
    stages = [stage for part in parts.values() for stage in part.stages.values()]
    files = {name for stage in stages for name in (stage.graph, *stage.weights)}
    return Manifest(
        format=FORMAT,
        version=__version__,
        family=model.family,
        config={**stated_config, **msgspec.to_builtins(model.config)},
        traits=model.traits,
        checkpoint=origin,
        dtype=parts[last_part].dtype,
        axis=options.axis,
        rewrites=options.rewrites,
        parts=parts,
        released=released,
        files={name: store.files[name] for name in sorted(files)},
        layout=options.layout_of(last_part),
    )


def export_part(model: Autoencoder, part: PartName, store: WeightStore, options: ExportOptions) -> Part:
    """Traces a part's chunks, writes their stages into the store, and returns the part's entry in the manifest."""
    precision = options.parts[part]
    model = scaled(model, precision.scales)
    # A model that is defined on tiles of space runs a batch of them at once, and never divides one into bands.
    is_tiled = model.traits.tiling is not None
    banded = not options.uncut and not is_tiled
    # A planar graph mixes frames by reshapes that cost nothing, and a batch between the frames would make them copies.
    planar = options.layout_of(part) == "planar" and not is_tiled
    has_stores = model.traits.most_latent_frames(part) is not None
    holds_one_clip = needs_delay_line(model, part) or has_stores
    is_segmented = model.traits.segments is not None  # its chunks are given, and large enough without a batch
    takes_batches = is_tiled or (banded and not planar and not holds_one_clip and not is_segmented)
    has_long_chunks = banded and not planar and not is_segmented and WINOGRAD_4 in options.rewrites
    blank = Graph(store, getattr(torch, precision.dtype), batch=BATCH if takes_batches else 1, planar=planar)
    trace_options = TraceOptions(
        lowerings_with(options.rewrites),
        band_axis=ROW_AXIS if options.axis == "height" else COLUMN_AXIS,
        banded=banded,
        uncut=options.uncut,
        chunked=model.traits.is_causal(part),
        batched_stills=(banded or model.traits.is_image_model) and not has_stores,
        long_chunks=_LONG_CHUNKS if has_long_chunks else (),
    )
    chunks = _trace(model, part, blank, trace_options)
    first_chunk = next(iter(chunks.in_order.values()))
    _check_against_traits(model, part, chunks)
    programs: dict[str, Program] = {}
    stages: dict[str, Stage] = {}
    of_stills = {} if chunks.still is None else {"still": chunks.still}
    for name, chunk in (chunks.in_order | chunks.long | chunks.openings | of_stills).items():
        programs[name], its_stages = write_program(name, chunk, store)
        stages |= its_stages

    plain_nodes = _nodes_without_rewrites(model, part, blank, trace_options)
    frames, openings = model.traits.segmented, [programs[name] for name in chunks.openings]
    rare = [each for each in openings if frames is not None and not frames.is_usual(part, each.input_frames)]
    return Part(
        programs=tuple(programs[name] for name in chunks.in_order),
        stages=stages,
        banded=trace_options.banded,
        min_side=max(map(_min_side, plain_nodes)),
        clamp=first_chunk.clamp,
        plain_multiplications=spelled(multiplications(plain_nodes, "Conv")),
        long_programs=tuple(programs[name] for name in chunks.long),
        delay=first_chunk.delay,
        still=programs.get("still"),
        second_alone_below=model.second_alone_below if part == "decoder" else 0,
        openings=tuple(each for each in openings if each not in rare),
        rare_openings=tuple(rare),
        input_scales={layer: scales.input for layer, scales in precision.scales.items() if scales.input != 1},
    )


def _min_side(node: Node) -> int:
    """Returns the fewest latent lines of a frame that a node can take. Its margins may be copies of the frame's."""
    if not isinstance(node.operator, Prologue) or node.operator.edge not in ("reflect", "circular"):
        return 1
    _, _, rows, columns = node.named_inputs["x"].shape
    scale = min(quotient(rows, ROWS), quotient(columns, COLUMNS))
    lines = max(node.operator.margins) + (1 if node.operator.edge == "reflect" else 0)  # that leaves out the edge
    return ceil_div(lines, scale)


def _trace(model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions) -> TracedChunks:
    if model.traits.segments is not None:
        return trace_segments(model, part, blank, options)
    trace = trace_delay_line if needs_delay_line(model, part) else trace_chunks
    return trace(model, part, blank, options)


def _check_against_traits(model: Autoencoder, part: PartName, chunks: TracedChunks) -> None:
    """Refuses a part that does not make what its traits say. The runtime sizes its buffers by them."""
    traits = model.traits
    scale = traits.output_scale(part)
    for index, chunk in enumerate((chunks.in_order | chunks.openings).values()):
        if chunk.tracer.stores and traits.most_latent_frames(part) is None:
            raise UnsupportedLayerError(part, "it keeps every frame, so its traits must state `max_latent_frames`")
        if traits.windows is not None:
            frames = chunk.result.frame_count  # which are cut and blended later
        elif traits.segments is not None:
            frames = traits.output_frames(part, chunk.input_frames)
        elif part == "encoder" or (index == 0 and chunk.delay == 0 and not traits.pairs_frames):
            frames = 1
        else:
            frames = traits.time_stride or 1
        expected = (traits.output_channels(part), frames, scale * ROWS, scale * COLUMNS)
        _, channels, rows, columns = chunk.output.shape
        found = (channels, chunk.result.frame_count, rows, columns)
        if found != expected:
            raise UnsupportedLayerError(
                part,
                f"by its traits, chunk {index} must give (channels, frames, rows, columns) = {expected}, found {found}",
            )


def _nodes_without_rewrites(model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions) -> list[Node]:
    """Returns the operators that the last program would have with no rewrites. No weight is read or written."""
    on_meta = {id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in model.parameters()}
    weightless = deepcopy(model, memo=on_meta)
    counting_graph = replace(blank, store=InlineStore())
    plain_options = replace(options, lowerings=lowerings_with(rewrites=()), long_chunks=())
    if model.traits.segments is None:
        chunks = _trace(weightless, part, counting_graph, plain_options)
    else:
        chunks = trace_segments(weightless, part, counting_graph, plain_options, with_openings=False)
    last_chunk = list(chunks.in_order.values())[-1]
    return [node for stage in last_chunk.tracer.stages for node in stage.nodes]
