"""Prints the commands that build TensorRT engines from the graphs in this folder. It needs the package onnx.

python commands.py 720x1280
"""

import argparse
import json
import math
import shlex
from collections.abc import Iterable
from pathlib import Path

import onnx

MAX_ELEMENTS = 2**31 - 1  # of one tensor, in TensorRT


def evaluate(size: int | str, symbols: dict[str, int]) -> int:
    """Returns the value of a size such as "8*h + 2"."""
    total = 0
    for term in str(size).split(" + "):
        total += math.prod(symbols[factor] if factor.isalpha() else int(factor) for factor in term.split("*"))
    return total


def input_shapes(path: Path, height: int, width: int) -> dict[str, list[int]]:
    """Returns the shape of each of a graph's inputs, for frames of this many pixels."""
    model = onnx.load(path, load_external_data=False)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    traits = json.loads(metadata["traits"])
    stride = traits["stride"]
    if min(height, width) < 1 or height % stride or width % stride:
        raise ValueError(f"height and width must be multiples of {stride}, found {height}x{width}")
    if traits["tiling"] is not None:  # the graph computes one tile
        height, width = (min(side, traits["tiling"]["side"]) for side in (height, width))

    symbols = {"h": height // stride, "w": width // stride, "n": 1}
    if any(evaluate(size, symbols) > MAX_ELEMENTS for size in json.loads(metadata["largest_tensors"])):
        raise ValueError(f"at {height}x{width}, {path.name} has a tensor of 2^31 elements or more; use a smaller size")
    return {
        tensor.name: [evaluate(size.dim_param or size.dim_value, symbols) for size in tensor.type.tensor_type.shape.dim]
        for tensor in model.graph.input
    }


def commands(paths: Iterable[Path], height: int, width: int) -> str:
    """Returns a line for each graph and tool. The lines name the files relative to their folder."""
    trtexec, polygraphy = [], []
    for path in sorted(paths):
        shapes = input_shapes(path, height, width)
        engine = f"{path.stem}.engine"

        listed = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
        words = ["trtexec", f"--onnx={path.name}", f"--saveEngine={engine}", "--stronglyTyped", "--noTF32"]
        trtexec.append(shlex.join([*words, "--skipInference", f"--shapes={listed}"]))

        words = ["polygraphy", "convert", path.name, "-o", engine, "--convert-to", "trt", "--strongly-typed"]
        words += ["--input-shapes", *(f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items())]
        polygraphy.append(shlex.join(words))

    rtx = [f"POLYGRAPHY_USE_TENSORRT_RTX=1 {line}" for line in polygraphy]
    groups = {"trtexec": trtexec, "Polygraphy": polygraphy, "Polygraphy, with TensorRT-RTX": rtx}
    return "\n\n".join("\n".join([f"# {title}", *lines]) for title, lines in groups.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", metavar="HxW", help="of a frame, in pixels")
    args = parser.parse_args()
    height, _, width = args.size.partition("x")
    if not (height.isdecimal() and width.isdecimal()):
        parser.error(f"expected a size like 720x1280, found {args.size!r}")
    try:
        print(commands(Path(__file__).parent.glob("*.onnx"), int(height), int(width)))
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
