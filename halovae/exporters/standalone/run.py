"""Runs a clip or a picture through the graphs in this folder. It needs the packages onnxruntime and onnx.

python run.py decoder latents.npy pixels.npy
python run.py encoder pixels.npy moments.npy --device cuda
"""

import argparse
import ctypes
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # without it, ONNX Runtime reports to its maker

import onnxruntime as ort

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# Each type in NumPy, and its number in ONNX.
TYPES = {"float32": (np.float32, 1), "float16": (np.float16, 10), "bfloat16": (ml_dtypes.bfloat16, 16)}
NUMBERS = ("step", "flush", "timestep")  # the inputs that a graph may have besides frames and caches


class NotFiniteError(ValueError):
    """The result holds NaN or infinity."""


class OnnxProgram:
    """One program: it turns one chunk of frames, and the caches of the chunk before, into frames and new caches."""

    def __init__(self, path: Path, device: str) -> None:
        """`device` is cpu, cuda or cuda:N."""
        self.device, _, index = device.partition(":")
        self.device_index = int(index or 0)
        provider = PROVIDERS[self.device]
        # With TF32, which is the default, float32 keeps only about three digits in its products.
        options = {"device_id": self.device_index, "use_tf32": 0} if self.device == "cuda" else {}
        self.session = ort.InferenceSession(path, providers=[(provider, options)], enable_fallback=0)
        if self.session.get_providers()[0] != provider:
            raise ValueError(f"ONNX Runtime cannot start its {provider}")
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.takes_batches = isinstance(self.session.get_inputs()[0].shape[0], str)  # its first size has an `n`

    def run(
        self, chunk: np.ndarray, past: dict[str, ort.OrtValue], numbers: dict[str, float] | None = None
    ) -> tuple[np.ndarray, dict[str, ort.OrtValue]]:
        """`chunk` is (frames, channels, height, width). The caches stay on the device. A number is 0 by default."""
        dtype, onnx_type = TYPES[self.metadata["dtype"]]
        chunk = np.ascontiguousarray(chunk, dtype)
        binding = self.session.io_binding()
        binding.bind_ortvalue_input("input", ort.OrtValue.ortvalue_from_numpy_with_onnx_type(chunk, onnx_type))
        for name, cache in past.items():
            binding.bind_ortvalue_input(f"past.{name}", cache)
        inputs = [port.name for port in self.session.get_inputs()]
        given = {name: np.full((1, 1), (numbers or {}).get(name, 0), np.float32) for name in NUMBERS if name in inputs}
        for name, number in given.items():
            binding.bind_cpu_input(name, number)
        names = [output.name for output in self.session.get_outputs()]
        for name in names:
            place = ("cpu", 0) if name == "output" else (self.device, self.device_index)
            binding.bind_output(name, *place)
        self.session.run_with_iobinding(binding)

        results = dict(zip(names, binding.get_outputs(), strict=True))
        output = results.pop("output")
        data = ctypes.string_at(output.data_ptr(), output.tensor_size_in_bytes())  # `numpy()` lacks bfloat16
        frames = np.frombuffer(data, dtype).reshape(output.shape()).astype(np.float32)
        return frames, {name.removeprefix("present."): cache for name, cache in results.items()}

    def empty_caches(self, rows: int, columns: int) -> dict[str, ort.OrtValue]:
        """Returns zeros for a delay line to start from, for latents of this size."""
        dtype, onnx_type = TYPES[self.metadata["dtype"]]
        caches = {}
        for name, (frames, channels, height, width) in json.loads(self.metadata["unit_caches"]).items():
            zeros = np.zeros((frames, channels, height * rows, width * columns), dtype)
            caches[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, onnx_type)
        return caches


def load(paths: Iterable[Path], device: str = "cpu") -> list[OnnxProgram]:
    """Opens all of a part's graphs for `run`."""
    graphs = in_order([OnnxProgram(path, device) for path in paths])
    if json.loads(graphs[0].metadata["traits"])["tiling"] is not None:
        raise ValueError("this model blends overlapping tiles and windows, and a graph computes only one of them")
    return graphs


def in_order(graphs: list[OnnxProgram]) -> list[OnnxProgram]:
    """Returns a part's graphs in the order in which a clip runs them."""
    if not graphs:
        raise ValueError("there is no graph of this part")
    if len({(graph.metadata["export"], graph.metadata["part"]) for graph in graphs}) > 1:
        raise ValueError("the graphs are of different parts or exports")
    by_program = {graph.metadata["program"]: graph for graph in graphs}
    programs = graphs[0].metadata["programs"].split(",")
    if by_program.keys() != set(programs):
        raise ValueError(f"expected a graph for each of {', '.join(programs)}, found {', '.join(by_program)}")
    return [by_program[program] for program in programs]


def run_chunks(
    graphs: list[OnnxProgram], frames: np.ndarray, timestep: float = 0.0, items: int = 1
) -> Iterator[np.ndarray]:
    """Yields the result of each chunk. Chunk i runs graph i, and the last graph runs all chunks after that.

    With several `items`, `frames` holds the first frame of each, then the second of each, and so on.
    """
    if graphs[0].metadata["delay"] != "0":
        yield from run_delay_line(graphs[0], frames, timestep)
        return
    past: dict[str, ort.OrtValue] = {}
    index = 0
    while len(frames) > 0:
        graph = graphs[min(index, len(graphs) - 1)]
        count = items * int(graph.metadata["input_frames"])
        if len(frames) < count:
            raise ValueError(f"the last chunk needs {count} frames, found {len(frames)}; trim or pad the clip")
        result, past = graph.run(frames[:count], past, {"timestep": timestep})
        yield result
        frames = frames[count:]
        index += 1


def run_delay_line(graph: OnnxProgram, latents: np.ndarray, timestep: float) -> Iterator[np.ndarray]:
    """Yields the frames of a decoder that looks ahead. They come out late, and the last ones only in a flush."""
    delay, rate = int(graph.metadata["delay"]), int(graph.metadata["output_frames"])
    clip_frames = 1 + rate * (len(latents) - 1)
    past = graph.empty_caches(*latents.shape[2:])
    for step in range(len(latents) + delay // rate):
        flush = max(step + 1 - len(latents), 0)  # in a flush the input is ignored
        result, past = graph.run(
            latents[step - flush][None], past, {"step": step, "flush": flush, "timestep": timestep}
        )
        start = step * rate - delay  # the place of the result in the clip
        if start + rate > 0:
            yield result[max(-start, 0) : clip_frames - start]


def run_stills(graph: OnnxProgram, clips: np.ndarray, timestep: float, at_once: int) -> np.ndarray:
    """Takes and returns (B, T, C, H, W), in which every frame is a picture of its own."""
    stills = clips.reshape(-1, *clips.shape[2:])
    groups = [stills[start : start + at_once] for start in range(0, len(stills), at_once)]
    results = np.concatenate([graph.run(group, {}, {"timestep": timestep})[0] for group in groups])
    return results.reshape(*clips.shape[:2], *results.shape[1:])


def run(graphs: list[OnnxProgram], batch: np.ndarray, timestep: float = 0.0, at_once: int = 1) -> np.ndarray:
    """Takes and returns (B, C, T, H, W), or (B, C, H, W) for pictures. An image model takes `at_once` in a call."""
    if batch.ndim == 4:
        return run(graphs, batch[:, :, None], timestep, at_once)[:, :, 0]
    multiple = int(graphs[0].metadata["input_multiple"])
    if batch.ndim != 5 or batch.shape[3] % multiple or batch.shape[4] % multiple:
        raise ValueError(f"expected (B, C, T, H, W), with H and W in multiples of {multiple}, found {batch.shape}")
    clips = batch.swapaxes(1, 2)
    are_stills = clips.shape[1] == 1 or graphs[0].metadata["program"] == "single"
    if are_stills and graphs[0].takes_batches:
        results = run_stills(graphs[0], clips, timestep, at_once)
    else:
        results = np.stack([np.concatenate(list(run_chunks(graphs, frames, timestep))) for frames in clips])
    if not np.isfinite(results).all():
        raise NotFiniteError("the result holds NaN or infinity; check the input's scale, or export in another type")
    return results.swapaxes(1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("encoder", "decoder"))
    parser.add_argument("input", type=Path, help="a .npy file")
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", choices=tuple(PROVIDERS), default="cpu")
    parser.add_argument("--timestep", type=float, default=0.0, help="for a decoder that takes one")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="pictures in one call of an image model")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error(f"--batch must be at least 1, found {args.batch}")
    graphs = load(Path(__file__).parent.glob(f"{args.part}_*.onnx"), args.device)
    np.save(args.output, run(graphs, np.load(args.input), args.timestep, args.batch))


if __name__ == "__main__":
    main()
