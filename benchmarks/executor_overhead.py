"""The executor's own time per band and chunk, on a tiny frame, with engine calls taken out."""

import statistics
import tempfile
from functools import partial
from unittest import mock

import torch

import halovae
from halovae.demo import TOY
from halovae.runtime.backends.onnxruntime import OnnxRuntime
from halovae.tools.measuring import seconds

CHUNKS = 50

if __name__ == "__main__":
    latents = torch.zeros(1, 16, CHUNKS, 4, 4)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(OnnxRuntime, "load", lambda *_: lambda *_: None):
        halovae.export(TOY, folder, dtype="float32", parts=["decoder"])  # the full-size model's plan, narrower
        for tiles in (1, 2, 4):
            with halovae.load(folder, backend="onnxruntime", device="cpu", tiles=tiles) as vae:
                with mock.patch("torch.empty", torch.zeros):  # no stage writes, so buffers must start finite
                    vae.decode(latents)
                times = [seconds(partial(vae.decode, latents), vae.device) for _ in range(5)]
            print(f"{tiles} tiles: {1000 * statistics.median(times) / CHUNKS / tiles:.2f} ms per band and chunk")
