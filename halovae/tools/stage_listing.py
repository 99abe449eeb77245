"""`halovae inspect --stage`: a stage's graph as text, one operator after another."""

import os
import textwrap
from typing import Any

import onnx_ir as ir

from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import FusedCall, FusedGraph, attributes_of, spec_of
from halovae.bundle.manifest import Stage
from halovae.errors import InputError

_LINE_WIDTH = 120


def list_stages(path: str | os.PathLike[str], name: str) -> dict[str, list[str]]:
    """Returns the lines of each stage whose title holds `name`, or whose hash starts with it. The keys are hashes."""
    bundle = Bundle(path)
    stages: dict[str, Stage] = {}
    programs: dict[str, list[str]] = {}  # those that run each stage
    for part_name, part in bundle.manifest.parts.items():
        for program in filter(None, (*part.all_programs, part.still)):
            for key in dict.fromkeys(run.stage for run in program.runs):
                stages[key] = part.stages[key]
                programs.setdefault(key, []).append(f"{part_name} {program.name}")
    chosen = [key for key, stage in stages.items() if name in stage.title or key.startswith(name)]
    if not chosen:
        titles = ", ".join(dict.fromkeys(stage.title for stage in stages.values()))
        raise InputError(f"{bundle.quoted} has no stage named {name!r}; its stages are {titles}")
    return {key: _listing(bundle, stages[key], programs[key]) for key in chosen}


def _listing(bundle: Bundle, stage: Stage, programs: list[str]) -> list[str]:
    stored = FusedGraph(bundle.graph_alone(stage))
    lines = [f"{stage.title} ({stage.graph}), in {', '.join(programs)}"]
    lines += [f"  {_declaration(value)}" for value in stored.graph.inputs]
    for node in stored.graph:
        lines += _node_lines(node, stored.call_of(node))
    return lines


def _node_lines(node: ir.Node, call: FusedCall | None) -> list[str]:
    """Returns the operator with its arguments, then its attributes, and then a line for each result."""
    if call is None:
        name, attributes = node.op_type, attributes_of(node)
        arguments = [_argument(value) for value in node.inputs]
        results = [_declaration(value) for value in node.outputs]
    else:
        name, attributes = type(call.operator).__name__, call.operator.attributes()
        arguments = [f"{role}={_argument(value)}" for role, value in call.inputs.items()]
        results = [f"{role} {_declaration(value)}" for role, value in call.outputs.items()]
    settings = [f"{key}={_literal(value)}" for key, value in attributes.items()]
    lines = _wrapped(f"{name}({', '.join(arguments)})", indent=2)
    lines += _wrapped(" ".join(settings), indent=6)
    lines += [f"    -> {result}" for result in results]
    return lines


def _wrapped(text: str, indent: int) -> list[str]:
    return textwrap.wrap(
        text, _LINE_WIDTH, initial_indent=" " * indent, subsequent_indent=" " * 6, break_on_hyphens=False
    )


def _declaration(value: ir.Value) -> str:
    if value.shape is None:  # format 1 states no types for the tensors inside a graph
        return str(value.name)
    return f"{value.name}: {_type(value)}"


def _type(value: ir.Value) -> str:
    spec = spec_of(value)
    return f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"


def _argument(value: ir.Value | None) -> str:
    """Shows a tensor by its name, a weight by its type, and sizes and scalars by their values."""
    if value is None:  # an optional input that is left out
        return "_"
    constant = value.const_value
    if constant is None:
        return str(value.name)
    if constant.dtype == ir.DataType.INT64 or not constant.shape:
        return _literal(constant.numpy().tolist())
    return _type(value)


def _literal(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    if not isinstance(value, list | tuple):
        return str(value)
    is_matrix = len(value) > 0 and isinstance(value[0], list | tuple)
    separator = ", " if is_matrix else ","  # lines wrap at spaces, and so only between a matrix's rows
    return f"[{separator.join(map(_literal, value))}]"
