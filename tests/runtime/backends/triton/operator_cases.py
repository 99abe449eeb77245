"""Fused operators on their own, each as a stage of one node, for the tests of single kernels."""

import torch
from msgspec import Struct

from halovae.bundle import operators as op
from halovae.exporters.ir.arithmetic import as_matrix, identity
from halovae.exporters.ir.dims import BATCH, COLUMNS, FULL, ROWS, dim
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.ir.weights import InlineStore
from halovae.exporters.write import serialised
from halovae.runtime.backends.triton.graph import read_stage_graph

WIDE = ("moments", "gamma", "beta", "mask", "scale", "cos", "sin", "step", "flush")
h, w, n = ROWS, COLUMNS, BATCH


class Case(Struct):
    operator: op.Operator
    shapes: dict
    wide: tuple = WIDE  # the inputs in float32
    batch: object = n

    def step(self, dtype, folder):
        """Writes the operator as a stage in `folder`, and returns the one Step that the backend reads from it."""
        graph = Graph(InlineStore(), getattr(torch, dtype), batch=self.batch)
        inputs = {
            name: Value(graph.wide if name in self.wide else graph.dtype, tuple(map(dim, shape)))
            for name, shape in self.shapes.items()
        }
        outputs = emit_fused(graph, self.operator, **inputs)
        (folder / "stage.onnx").write_bytes(serialised(graph.nodes, [*inputs.values()], [*outputs.values()]))
        (step,) = read_stage_graph(folder / "stage.onnx").steps
        return step


def dense_mix(rows, columns):
    return as_matrix(torch.randn(rows, columns, generator=torch.Generator().manual_seed(1)) / columns**0.5)


def selection(*frames, among):
    """Returns a mix whose rows each pick one of `among` frames, or zeros for None."""
    zeros = (0.0,) * among
    return tuple(zeros if frame is None else identity(among)[frame] for frame in frames)


def modulate(channels, groups, frames, side):
    shapes = {"x": (2 * frames, channels, side * h, side * w), "moments": (2, 2 * frames, groups)}
    shapes |= dict.fromkeys(("gamma", "beta"), (groups, channels // groups))
    shapes |= dict.fromkeys(("gain", "shift"), (2, channels, h, w))
    return Case(op.Modulate(1e-3, frames, side), shapes, batch=1)


def prologue(channels, frames=1, past=0, groups=0, masked=False, modulation=(), **fields):
    fields = {"operands": ((frames, 1),), "mix": identity(frames), **fields}
    operator = op.Prologue(frames=frames, **fields)
    top, left, bottom, right = operator.margins
    shapes = {"x": (frames * n, channels, h, w)}
    if operator.norm == "group":
        parameter = (groups, channels // groups)
        shapes |= {"moments": (2, frames * n, groups), "gamma": parameter, "beta": parameter}
    if operator.norm == "pixel":
        shapes["gamma"] = (channels, 1, 1)
    shapes |= dict.fromkeys(modulation, (1, channels))
    if operator.halo_axis:
        along_rows = operator.halo_axis == 2
        halo_size = (top + bottom, w) if along_rows else (h, left + right)
        shapes["halo"] = (frames * n, channels, *halo_size)
        if masked:
            shapes["mask"] = (1, 1, 2, 1) if along_rows else (1, 1, 1, 2)
    if past:
        shapes["past"] = (past * n, channels + operator.ones, h + top + bottom, w + left + right)
    return Case(operator, shapes)


def epilogue(channels, products, mix, bias=True, residual=False, **fields):
    """`products` holds (frames, parts) for each product."""
    operator = op.Epilogue(channels, tuple(frames for frames, _ in products), mix, **fields)
    phases, extra, scale = (4, 1, 2) if operator.shuffle else (1, 0, 1)
    shapes = {
        f"product{index}": (frames * n, parts * phases * channels, h + extra, w + extra)
        for index, (frames, parts) in enumerate(products)
    }
    if bias:
        shapes["bias"] = (channels, 1, 1)
    if residual:
        shapes["residual"] = (len(mix) * n, channels, scale * h, scale * w)
    return Case(operator, shapes)


def rearrange(source, target, shape, like=False, **sizes):
    sizes = {"b": "n", "h": "h", "w": "w", **sizes}
    source = tuple(source.split(", "))
    target = tuple(target.split(", "))
    operator = op.Rearrange(tuple(sizes), tuple(map(str, sizes.values())), source, target, len(target) == 4)
    shapes = {"x": shape}
    if like:
        shapes["like"] = (n, 1, h, w)
    return Case(operator, shapes)


def delay(channels, frames, past, first, last, steps=1):
    """The check takes 1 for both `step` and `flush`."""
    shapes = {"x": (frames, channels, h, w), "past": (past, channels, h, w), "step": (1, 1), "flush": (1, 1)}
    return Case(op.Delay(first, last, steps), shapes, batch=dim(1))


def rotary(width, table, **fields):
    return Case(op.Rotary(**fields), {"x": (n, h * w, 3, width), "cos": table, "sin": table})


NORM = {"eps": 1e-6, "activation": "silu"}
HALO = {"halo_axis": 2, "margins": (1, 0, 1, 0)}
TOKENS = (n, h * w, 24)

CASES = {
    "prologue: group norm, F(4,3)": prologue(
        32, 4, past=2, groups=8, masked=True, norm="group", **NORM, **HALO,
        operands=((1, 1),) * 6, mix=dense_mix(6, 6), history=selection(4, 5, among=6),
    ),
    "prologue: groups of three, points side by side": prologue(
        12, 2, past=2, groups=4, masked=True, norm="group", **NORM, **HALO, operands=((1, 4),), mix=dense_mix(4, 4)
    ),
    "prologue: pixel norm, zeros for history": prologue(
        24, masked=True, norm="pixel", **NORM, halo_axis=3, margins=(0, 1, 0, 1), history=selection(None, 0, among=1)
    ),
    "prologue: ones, operands of two shapes": prologue(
        6, 2, past=1, masked=True, ones=16, **HALO,
        operands=((1, 1), (2, 2)), mix=selection(0, 0, 1, 1, 2, among=3), history=selection(2, among=3),
    ),
    "prologue: clamp": prologue(3, 2, masked=True, activation="silu", clamp=(0.1, 0.6), **HALO),
    "prologue: rms norm": prologue(24, 2, masked=True, norm="rms", eps=0.3, activation="silu", **HALO),
    "prologue: rms norm, modulated": prologue(12, masked=True, norm="rms", modulation=("gamma", "beta"), **HALO),
    **{
        f"prologue: {activation}": prologue(5, masked=True, activation=activation, slope=0.2, **HALO)
        for activation in ("relu", "leaky-relu", "gelu", "gelu-tanh", "tanh", "sigmoid")
    },
    **{
        f"prologue: a window that slides by {step}": prologue(
            16, 2 + 4 * step, groups=4, masked=True, norm="group", **NORM, **HALO,
            operands=((4, 3),),
            mix=selection(*(step * at + tap for at in range(4) for tap in (0, 1, step + 1)), among=2 + 4 * step),
        )
        for step in (1, 3)
    },
    "prologue: history alone": prologue(9, 4, past=2, operands=(), mix=(), history=selection(4, 5, among=6)),
    **{
        f"prologue: {edge}, {margins}, halo axis {axis}": prologue(5, edge=edge, margins=margins, halo_axis=axis)
        for edge in ("zeros", "reflect", "replicate")
        for margins in ((1, 1, 1, 1), (0, 0, 1, 1))
        for axis in (0, 2, 3)
    },
    "epilogue: F(4,3), residual, moments": epilogue(32, [(1, 1)] * 6, dense_mix(4, 6), residual=True, groups=8),
    "epilogue: three groups of five": epilogue(15, [(1, 4)], dense_mix(2, 4), groups=3),
    "epilogue: three groups of four": epilogue(12, [(2, 1)], identity(2), bias=False, groups=3),
    "epilogue: one group": epilogue(6, [(1, 1)], identity(1), groups=1),
    "epilogue: shuffle": epilogue(12, [(1, 2), (2, 2)], identity(6), residual=True, shuffle=True, groups=2),
    "epilogue: shuffle after F(2,3)": epilogue(8, [(1, 1)] * 4, dense_mix(2, 4), shuffle=True),
    "epilogue: shares of taps": epilogue(3, [(2, 3), (1, 3)], ((1.0, 0, 0, 0, 1.0, 0, 0, 0, 1.0),)),
    "delay: inside the clip": delay(8, 2, past=2, first=-3, last=9),
    "delay: both ends of the clip": delay(5, 4, past=2, first=5, last=7),
    "delay: a long chunk with both ends": delay(8, 8, past=2, first=6, last=9, steps=4),
    "delay: one frame, after the clip": delay(8, 1, past=2, first=-3, last=1),
    "rearrange: channels to frames": rearrange("t b, dt c, h, w", "t dt b, c, h, w", (2 * n, 16, h, w), t=2, dt=2, c=8),
    "rearrange: patches": rearrange("b, c, h dy, w dx", "b, c dx dy, h, w", (n, 3, 2 * h, 2 * w), c=3, dy=2, dx=2),
    "rearrange: whole pixels": rearrange("b, c, h dy, w", "b, dy c, h, w", (n, 8, 2 * h, w), c=8, dy=2),
    "rearrange: mean": rearrange("b, c run, h dy, w", "b, c, h, w", (n, 15, 2 * h, w), c=5, run=3, dy=2),
    "rearrange: repeat": rearrange("b, c, h, w", "b, c k, h dy, w", (n, 100, h, w), c=100, k=3, dy=2),
    "rearrange: to tokens": rearrange("t b, c, h, w", "b, t h w, c", (3 * n, 6, h, w), t=3, c=6),
    "rearrange: from tokens": rearrange("b, h w, c dt dy", "dt b, c, h dy, w", (n, h * w, 12), True, c=3, dt=2, dy=2),
    "add_norm: sum": Case(op.AddNorm(), {"x": TOKENS, "branch": TOKENS, "scale": (24,)}, ("x", *WIDE)),
    "add_norm: sum, layer norm": Case(
        op.AddNorm("layer", 1e-5),
        {"x": TOKENS, "branch": TOKENS, "scale": (24,), "gamma": (24,), "beta": (24,)},
        ("x", *WIDE),
    ),
    "add_norm: rms norm": Case(op.AddNorm("rms", 0.3), {"x": TOKENS}),
    "rotary: half-split, norm": rotary(64, (1, h * w, 1, 24), norm=True, eps=0.3),
    "rotary: a table per item and head": rotary(12, (n, h * w, 3, 6)),
    "rotary: interleaved": rotary(20, (1, h * w, 1, 7), interleaved=True),
    "modulate": modulate(16, groups=4, frames=2, side=2),
    "modulate: a width that is no power of two": modulate(12, groups=3, frames=1, side=1),
    "gate": Case(op.Gate(), {"x": (n, h * w, 1100), "gate": (n, h * w, 1100)}),
    "linear": Case(op.Linear(), {"x": TOKENS, "weight": (24, 10), "bias": (10,)}),
    "frame attention": Case(op.FrameAttention(), {"queries": (n, 2, h, w), "keys": (n, 2, FULL, w)}),
    "frame attention across frames": Case(
        op.FrameAttention(across_frames=True), {"queries": (1, 2, h, w), "keys": (3, FULL * w, 2)}
    ),
    "frame attention, values": Case(op.FrameAttention(), dict.fromkeys(("queries", "keys", "values"), (n, 2, h, w))),
}  # fmt: skip
