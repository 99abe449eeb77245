"""Many clients at one server, with requests of mixed sizes, and bad, oversized and abandoned ones among them.

Every good answer is checked against the eager model. It fails if one is wrong, or if the server's memory, threads or
file descriptors grow. Flags that it does not know go to `halovae serve`.

python -m tests.soak.server BUNDLE --checkpoint SOURCE --gpus 2
"""

import argparse
import http.client
import io
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlencode

import av
import numpy as np
import psutil
import requests
import torch
from torch import Tensor

from benchmarks.seeded import seeded_input
from benchmarks.serving import BYTE_FRAMES, Server, post, query_for, started_server, tensor_in
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.io.pixels import to_frames
from halovae.models import Autoencoder, load_model

GOOD = ["pixels"] * 4 + ["frames"] * 4 + ["latents"] * 4 + ["mp4"] * 2
BAD = ["not finite", "wrong shape", "oversized", "abandoned body", "abandoned wait", "abandoned answer"]
MOST_GROWTH = 1.05  # of memory, from the second quarter of the run to the last
MOST_MP4_ERROR = 0.02  # of a frame's brightness, on average; the codec is lossy
LUMA = np.array([0.2126, 0.7152, 0.0722])


class Case(NamedTuple):
    latents: Tensor
    decoded: Tensor
    frames: np.ndarray  # (T, H, W, 3) in [0, 1]
    pixels: Tensor
    encoded: Tensor  # the mean


class Usage(NamedTuple):
    """Of the server and its ranks together."""

    mebibytes: float
    threads: int
    descriptors: int


def make_case(model: Autoencoder, frames: int, rows: int, columns: int) -> Case:
    size = (rows * model.traits.stride, columns * model.traits.stride)
    latents, pixels = (seeded_input(model, part, frames, size) for part in ("decoder", "encoder"))
    decoded, mean = model.run("decoder", latents), model.run("encoder", pixels).chunk(2, dim=1)[0]
    return Case(latents, decoded, to_frames(model.traits, decoded[0]), pixels, mean)


def usage_of(server: Server) -> Usage:
    processes: list[psutil.Process] = [server.process, *server.process.children()]
    return Usage(
        sum(process.memory_info().rss for process in processes) / 2**20,
        sum(process.num_threads() for process in processes),
        sum(process.num_fds() for process in processes),
    )


def is_answered_rightly(url: str, kind: str, case: Case, tolerance: float) -> bool:
    decode = f"{url}/decode"
    if kind == "pixels":
        return relative_error(tensor_in(post(decode, case.latents, output_type="pt")), case.decoded) < tolerance
    if kind == "latents":
        return relative_error(tensor_in(post(f"{url}/encode", case.pixels)), case.encoded) < tolerance
    if kind == "frames":
        frames = tensor_in(post(decode, case.latents, **BYTE_FRAMES)).numpy() / 255
        return frames.shape == case.frames.shape and abs(frames - case.frames).max() < 0.5 / 255 + 10 * tolerance
    if kind == "mp4":
        with av.open(io.BytesIO(post(decode, case.latents, output_type="mp4").content), "r") as file:
            frames = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], np.float32) / 255
        return frames.shape == case.frames.shape and abs((frames - case.frames) @ LUMA).mean() < MOST_MP4_ERROR
    if kind == "not finite":
        return is_refused(post(decode, case.latents / 0, **BYTE_FRAMES), 400)
    if kind == "wrong shape":
        return is_refused(post(decode, case.latents[:, 1:].contiguous(), **BYTE_FRAMES), 400)
    if kind == "oversized":
        return is_refused(post(decode, torch.zeros(1, case.latents.shape[1], 1, 300, 300), **BYTE_FRAMES), 413)
    abandon(url, kind, case.latents.repeat(1, 1, 20, 1, 1))
    return True


def is_refused(answer: requests.Response, status: int) -> bool:
    return answer.status_code == status and bool(answer.json()["error"])


def abandon(url: str, kind: str, latents: Tensor) -> None:
    body = latents.numpy().tobytes()
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.putrequest("POST", f"/decode?{urlencode(query_for(latents, **BYTE_FRAMES), doseq=True)}")
        connection.putheader("Content-Length", str(len(body)))
        connection.endheaders(body[: len(body) // 2] if kind == "abandoned body" else body)
        if kind == "abandoned answer":
            connection.getresponse().close()
        else:
            time.sleep(0.05)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=8)
    args, flags = parser.parse_known_args()
    model, choices = load_model(args.checkpoint).float(), random.Random(0)
    cases = [make_case(model, *size) for size in itertools.product((1, 5, 17), (2, 3, 5, 8), (2, 6))]
    plan = [(choices.choice(GOOD + BAD), choices.choice(cases)) for _ in range(args.requests)]

    wrong: Counter[str] = Counter()
    at_rest = []
    with started_server(args.bundle, flags) as server, ThreadPoolExecutor(args.clients) as clients:
        tolerance, started = TOLERANCES[requests.get(f"{server.url}/info").json()["dtype"]], time.perf_counter()
        per_round = len(plan) // 20
        for start in range(0, len(plan), per_round):
            outcomes = [
                (kind, clients.submit(is_answered_rightly, server.url, kind, case, tolerance))
                for kind, case in plan[start : start + per_round]
            ]
            wrong.update(kind for kind, is_right in outcomes if not is_right.result())
            time.sleep(0.5)  # for the last connections to close
            at_rest.append(usage_of(server))
        seconds = time.perf_counter() - started

    print(f"{len(plan)} requests in {seconds:.0f} s: {dict(Counter(kind for kind, _ in plan))}")
    print(f"wrong answers: {dict(wrong) or 'none'}")
    quarter = len(at_rest) // 4
    early, late = (
        Usage(*map(statistics.median_high, zip(*span, strict=True)))
        for span in (at_rest[quarter : 2 * quarter], at_rest[-quarter:])
    )
    for name, before, after in zip(Usage._fields, early, late, strict=True):
        print(f"{name}: {before:.0f} in the second quarter, {after:.0f} in the last")
    has_grown = late.threads > early.threads or late.descriptors > early.descriptors
    return int(bool(wrong) or has_grown or late.mebibytes > MOST_GROWTH * early.mebibytes)


if __name__ == "__main__":
    sys.exit(main())
