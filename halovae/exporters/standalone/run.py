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


class OnnxProgram:
    """One program: it turns one chunk of frames, and the caches of the chunk before, into frames and new caches."""

    def __init__(self, path: Path, device: str) -> None:
        self.device = device
        self.session = ort.InferenceSession(path, providers=[PROVIDERS[device]], enable_fallback=0)
        if self.session.get_providers()[0] != PROVIDERS[device]:
            raise ValueError(f"ONNX Runtime cannot start its {PROVIDERS[device]}")
        self.metadata = self.session.get_modelmeta().custom_metadata_map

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
            binding.bind_output(name, "cpu" if name == "output" else self.device)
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
    """Opens all of a part's graphs, and returns them in the order in which a clip runs them."""
    graphs = [OnnxProgram(path, device) for path in paths]
    if not graphs:
        raise ValueError("there is no graph of this part")
    if len({(graph.metadata["export"], graph.metadata["part"]) for graph in graphs}) > 1:
        raise ValueError("the graphs are of different parts or exports")
    if json.loads(graphs[0].metadata["traits"])["tiling"] is not None:
        raise ValueError("this model blends overlapping tiles and windows, and a graph computes only one of them")
    by_program = {graph.metadata["program"]: graph for graph in graphs}
    programs = graphs[0].metadata["programs"].split(",")
    if by_program.keys() != set(programs):
        raise ValueError(f"expected a graph for each of {', '.join(programs)}, found {', '.join(by_program)}")
    return [by_program[program] for program in programs]


def run_chunks(graphs: list[OnnxProgram], frames: np.ndarray, timestep: float = 0.0) -> Iterator[np.ndarray]:
    """Yields the result of each chunk. Chunk i runs graph i, and the last graph runs all chunks after that."""
    if graphs[0].metadata["delay"] != "0":
        yield from run_delay_line(graphs[0], frames, timestep)
        return
    past: dict[str, ort.OrtValue] = {}
    index = 0
    while len(frames) > 0:
        graph = graphs[min(index, len(graphs) - 1)]
        count = int(graph.metadata["input_frames"])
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


def run(graphs: list[OnnxProgram], batch: np.ndarray, timestep: float = 0.0) -> np.ndarray:
    """Takes and returns (B, C, T, H, W), or (B, C, H, W) for pictures."""
    if batch.ndim == 4:
        return run(graphs, batch[:, :, None], timestep)[:, :, 0]
    multiple = int(graphs[0].metadata["input_multiple"])
    if batch.ndim != 5 or batch.shape[3] % multiple or batch.shape[4] % multiple:
        raise ValueError(f"expected (B, C, T, H, W), with H and W in multiples of {multiple}, found {batch.shape}")
    clips = [np.concatenate(list(run_chunks(graphs, frames, timestep))) for frames in batch.swapaxes(1, 2)]
    if not all(np.isfinite(clip).all() for clip in clips):
        raise ValueError("the result holds NaN or infinity; check the input's scale, or export in another type")
    return np.stack(clips).swapaxes(1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("encoder", "decoder"))
    parser.add_argument("input", type=Path, help="a .npy file")
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", choices=tuple(PROVIDERS), default="cpu")
    parser.add_argument("--timestep", type=float, default=0.0, help="for a decoder that takes one")
    args = parser.parse_args()
    graphs = load(Path(__file__).parent.glob(f"{args.part}_*.onnx"), args.device)
    np.save(args.output, run(graphs, np.load(args.input), args.timestep))


if __name__ == "__main__":
    main()
