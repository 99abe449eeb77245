"""`halovae inspect --stage`: a stage's graph as text, an operator a line."""

import os
import textwrap
from typing import Any

import onnx_ir as ir

from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import attributes_of, fused_call, spec_of
from halovae.bundle.manifest import Run, Stage
from halovae.errors import InputError


def list_stages(path: str | os.PathLike[str], name: str) -> dict[str, list[str]]:
    """By hash, the lines of each stage whose title holds `name`, or whose hash starts with it."""
    bundle = Bundle(path)
    stages: dict[str, Stage] = {}
    programs: dict[str, list[str]] = {}
    for part_name, part in bundle.manifest.parts.items():
        for program in part.programs:
            for key in dict.fromkeys(step.stage for step in program.steps if isinstance(step, Run)):
                stages[key] = part.stages[key]
                programs.setdefault(key, []).append(f"{part_name} {program.name}")
    chosen = [key for key, stage in stages.items() if name in stage.title or key.startswith(name)]
    if not chosen:
        titles = ", ".join(dict.fromkeys(stage.title for stage in stages.values()))
        raise InputError(f"{bundle.quoted} has no stage named {name!r}; its stages are {titles}")
    return {key: _listing(bundle, stages[key], programs[key]) for key in chosen}


def _listing(bundle: Bundle, stage: Stage, programs: list[str]) -> list[str]:
    model = ir.load(bundle.graph_alone(stage))
    lines = [f"{stage.title} ({stage.graph}), in {', '.join(programs)}"]
    lines += [f"  {_declared(value)}" for value in model.graph.inputs]
    for node in model.graph:
        if call := fused_call(model, node):
            name, attributes = type(call.operator).__name__, call.operator.attributes()
            arguments = [f"{role}={_argument(value)}" for role, value in call.inputs.items()]
            results = [f"{role} {_declared(value)}" for role, value in call.outputs.items()]
        else:
            name, attributes = node.op_type, attributes_of(node)
            arguments = [_argument(value) for value in node.inputs]
            results = [_declared(value) for value in node.outputs]
        lines += _wrapped(f"{name}({', '.join(arguments)})", indent=2)
        described = " ".join(f"{key}={_attribute(value)}" for key, value in attributes.items())
        lines += _wrapped(described, indent=6)
        lines += [f"    -> {result}" for result in results]
    return lines


def _wrapped(text: str, indent: int) -> list[str]:
    return textwrap.wrap(text, 120, initial_indent=" " * indent, subsequent_indent=" " * 6, break_on_hyphens=False)


def _declared(value: ir.Value) -> str:
    """Format 1 states no types for the tensors inside a graph."""
    return str(value.name) if value.shape is None else f"{value.name}: {_type(value)}"


def _type(value: ir.Value) -> str:
    spec = spec_of(value)
    return f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"


def _argument(value: ir.Value | None) -> str:
    """A tensor by its name, a weight by its type, and sizes and scalars by their values."""
    if value is None:
        return "_"
    if value.const_value is None:
        return str(value.name)
    if value.dtype == ir.DataType.INT64 or not value.const_value.shape:
        return _attribute(value.const_value.numpy().tolist())
    return _type(value)


def _attribute(value: Any) -> str:
    if isinstance(value, list | tuple):
        separator = ", " if value and isinstance(value[0], list | tuple) else ","  # a matrix may wrap between rows
        return f"[{separator.join(map(_attribute, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value)
