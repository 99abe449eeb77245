"""Prints the commands that build TensorRT engines from the graphs in this folder. It needs the package onnx.

python commands.py 720x1280
python commands.py 1024x1024 --batch 4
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


def input_shapes(path: Path, height: int, width: int, batch: int = 1) -> dict[str, list[int]]:
    """Returns the shape of each of a graph's inputs, for frames of this many pixels. Not every graph has a batch."""
    model = onnx.load(path, load_external_data=False)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    traits = json.loads(metadata["traits"])
    stride = traits["stride"]
    if min(height, width) < 1 or height % stride or width % stride:
        raise ValueError(f"height and width must be multiples of {stride}, found {height}x{width}")
    if traits["tiling"] is not None:  # the graph computes one tile
        height, width = (min(side, traits["tiling"]["side"]) for side in (height, width))

    symbols = {"h": height // stride, "w": width // stride, "n": batch}
    if any(evaluate(size, symbols) > MAX_ELEMENTS for size in json.loads(metadata["largest_tensors"])):
        remedy = "use a smaller size" if batch == 1 else "use a smaller size or batch"
        raise ValueError(f"at {height}x{width}, {path.name} has a tensor of 2^31 elements or more; {remedy}")
    return {
        tensor.name: [evaluate(size.dim_param or size.dim_value, symbols) for size in tensor.type.tensor_type.shape.dim]
        for tensor in model.graph.input
    }


def trtexec_shapes(flag: str, shapes: dict[str, list[int]]) -> list[str]:
    return [f"{flag}=" + ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())]


def polygraphy_shapes(flag: str, shapes: dict[str, list[int]]) -> list[str]:
    return [flag, *(f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items())]


def commands(paths: Iterable[Path], height: int, width: int, batch: int = 1) -> str:
    """Returns a line for each graph and tool. The lines name the files relative to their folder.

    The engine of a graph that has a batch takes from one item up to `batch`.
    """
    ranges = {path: [input_shapes(path, height, width, items) for items in (1, batch)] for path in sorted(paths)}
    if batch > 1 and all(one == most for one, most in ranges.values()):
        raise ValueError("these graphs take one item at a time; leave --batch out")
    trtexec, polygraphy = [], []
    for path, (one, most) in ranges.items():
        if one == most:
            trtexec_flags, polygraphy_flags = {"--shapes": one}, {"--input-shapes": one}
        else:
            trtexec_flags = {"--minShapes": one, "--optShapes": most, "--maxShapes": most}
            polygraphy_flags = {"--trt-min-shapes": one, "--trt-opt-shapes": most, "--trt-max-shapes": most}
        engine = f"{path.stem}.engine"

        words = ["trtexec", f"--onnx={path.name}", f"--saveEngine={engine}", "--stronglyTyped", "--noTF32"]
        words.append("--skipInference")
        for flag, shapes in trtexec_flags.items():
            words += trtexec_shapes(flag, shapes)
        trtexec.append(shlex.join(words))

        words = ["polygraphy", "convert", path.name, "-o", engine, "--convert-to", "trt", "--strongly-typed"]
        for flag, shapes in polygraphy_flags.items():
            words += polygraphy_shapes(flag, shapes)
        polygraphy.append(shlex.join(words))

    rtx = [f"POLYGRAPHY_USE_TENSORRT_RTX=1 {line}" for line in polygraphy]
    groups = {"trtexec": trtexec, "Polygraphy": polygraphy, "Polygraphy, with TensorRT-RTX": rtx}
    return "\n\n".join("\n".join([f"# {title}", *lines]) for title, lines in groups.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", metavar="HxW", help="of a frame, in pixels")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="the most pictures or tiles in one call")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error(f"--batch must be at least 1, found {args.batch}")
    height, _, width = args.size.partition("x")
    if not (height.isdecimal() and width.isdecimal()):
        parser.error(f"expected a size like 720x1280, found {args.size!r}")
    try:
        print(commands(Path(__file__).parent.glob("*.onnx"), int(height), int(width), args.batch))
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
