"""Turns a program of a `--whole` bundle into an ONNX file that needs no manifest."""

from pathlib import Path

import msgspec
import onnx_ir as ir

from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.bundle.manifest import Program
from halovae.bundle.traits import PartName

MAX_FILE_BYTES = 2 * 10**9  # protobuf stops at 2 GiB
WEIGHTS_SUFFIX = ".data"


def write_graph(bundle: Bundle, part: PartName, program: Program, folder: Path) -> Path:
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

    path = folder / f"{model.graph.name}.onnx"
    if source.stat().st_size + stage.weight_bytes > MAX_FILE_BYTES:
        ir.save(model, path, external_data=path.name + WEIGHTS_SUFFIX)
    else:
        ir.save(ir.external_data.load_to_model(model), path)
    return path


def _place_of(port: str) -> int:
    """The frames come first, then the caches, and then any numbers."""
    if port in ("input", "output"):
        return 0
    return 1 if port.startswith(("past.", "present.")) else 2


def _metadata(bundle: Bundle, part: PartName, program: Program) -> dict[str, str]:
    """docs/standalone.md describes the keys."""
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
        "traits": _json(manifest.traits),
        "checkpoint": manifest.checkpoint.sha256,
        "export": bundle.id,
    }


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
