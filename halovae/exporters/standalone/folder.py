"""Writes a standalone export's folder: the graphs, two scripts, any models for a server, and a page on them all."""

import shutil
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
import onnx_ir as ir

from halovae._util.files import output_folder
from halovae._util.quantities import ceil_div
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.bundle.manifest import Program
from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.exporters.standalone.commands import commands
from halovae.exporters.standalone.triton_server import MAX_BATCH, can_be_served, write_served_model

README = "README.md"
MAX_FILE_BYTES = 2 * 10**9  # protobuf stops at 2 GiB
_SCRIPTS = ("run.py", "commands.py")
_EXAMPLE_PIXELS = 512  # a side of the frames in the page's commands
_EXAMPLE_LATENTS = 64  # at most, or the attention of a model with a small stride would pass TensorRT's limit


def write_standalone(folder: Path, write_whole_bundle: Callable[[Path], None]) -> None:
    """Has a `--whole` bundle written into a temporary folder, and makes the standalone files of it."""
    with output_folder(folder, replaces_own_files=True) as work:
        write_whole_bundle(work / "bundle")
        _write_files(Bundle(work / "bundle"), work)
        shutil.rmtree(work / "bundle")


def _write_files(bundle: Bundle, folder: Path) -> None:
    manifest, package = bundle.manifest, files("halovae.exporters.standalone")
    if manifest.traits.cycle is not None or manifest.traits.pairs_frames:
        raise InputError(
            f"this {manifest.traits.title} cuts frames as its full VAE does, and the standalone scripts do not; "
            "export it as a bundle"
        )
    graphs = []
    for name, part in manifest.parts.items():
        its_graphs = [_write_graph(bundle, name, program, folder) for program in part.programs]
        if can_be_served(manifest.traits):
            write_served_model(its_graphs[0], name, part.dtype, manifest.traits)
        graphs += its_graphs
    for script in _SCRIPTS:
        (folder / script).write_bytes((package / script).read_bytes())
    template = jinja2.Template((package / f"{README}.jinja").read_text(), trim_blocks=True, keep_trailing_newline=True)
    stride = manifest.traits.stride
    side = stride * min(ceil_div(_EXAMPLE_PIXELS, stride), _EXAMPLE_LATENTS)
    page = template.render(
        manifest=manifest,
        dtypes=describe_dtypes(manifest.dtypes),
        served_batch=MAX_BATCH if can_be_served(manifest.traits) else None,
        size=(side, side),
        commands=commands(graphs, side, side),
    )
    (folder / README).write_text(page, encoding="utf-8")


def _write_graph(bundle: Bundle, part: PartName, program: Program, folder: Path) -> Path:
    """Writes a program of a `--whole` bundle as an ONNX file that needs no manifest."""
    (run,) = program.runs
    stage = bundle.part(part).stages[run.stage]
    source = bundle.graph(stage)
    model = read_inlined(source)

    names = {program.input: "input", program.output: "output"}
    names |= {tensor: f"past.{cache}" for cache, tensor in program.caches_in.items()}
    names |= {tensor: f"present.{cache}" for cache, tensor in program.caches_out.items()}
    names |= {tensor: number for number, tensor in program.numbers.items()}
    ports = [*model.graph.inputs, *model.graph.outputs]
    for port, tensor in zip(ports, (*run.inputs, *run.outputs), strict=True):
        port.name = names[tensor]
    # For runtimes that bind by position, the caches are in one order on both sides.
    for side in (model.graph.inputs, model.graph.outputs):
        side[:] = sorted(side, key=lambda port: (_place_of(str(port.name)), port.name))

    model.graph.name = f"{part}_{program.name}"
    model.producer_version = bundle.manifest.version
    model.metadata_props.update(_metadata(bundle, part, program))
    model.metadata_props["largest_tensors"] = _json(stage.largest)
    if bundle.part(part).delay:
        unit = bundle.manifest.sizes(lines=1, across=1, full=1)
        shapes = {cache: program.tensors[tensor].resolve(unit) for cache, tensor in program.caches_in.items()}
        model.metadata_props["unit_caches"] = _json(shapes)

    path = folder / f"{model.graph.name}.onnx"
    if source.stat().st_size + stage.weight_bytes > MAX_FILE_BYTES:
        ir.save(model, path, external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path)
    return path


def _place_of(port: str) -> int:
    """Returns a rank for sorting. The frames come first, then the caches, and then any numbers."""
    if port in ("input", "output"):
        return 0
    return 1 if port.startswith(("past.", "present.")) else 2


def _metadata(bundle: Bundle, part: PartName, program: Program) -> dict[str, str]:
    """Returns what a runtime needs to know of a graph. docs/standalone.md describes the keys."""
    manifest = bundle.manifest
    return {
        "family": manifest.family,
        "dtype": bundle.part(part).dtype,
        "part": part,
        "program": program.name,
        "programs": ",".join(each.name for each in bundle.part(part).programs),
        "input_frames": str(program.input_frames),
        "output_frames": str(program.output_frames),
        "delay": str(bundle.part(part).delay),
        "input_multiple": str(manifest.traits.input_scale(part)),
        "min_side": str(manifest.traits.stride * bundle.part(part).min_side),
        "traits": _json(manifest.traits),
        "checkpoint": manifest.checkpoint.sha256,
        "origin": _json(manifest.checkpoint),
        "export": bundle.id,
    }


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
