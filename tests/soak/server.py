"""Many clients at one server, with requests of mixed sizes, and bad, oversized and abandoned ones among them.

Every good answer is checked against the eager model. It fails if one is wrong, or if the server's memory, threads or
file descriptors grow. At the end all clients send stills of one size to each bundle, and it fails if those take more
than half as many calls into the VAE as there are requests. Flags that it does not know go to `halovae serve`.

python -m tests.soak.server BUNDLE OTHER --checkpoint SOURCE OTHER_SOURCE --gpus 2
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
from urllib.parse import urlencode, urlsplit

import av
import numpy as np
import psutil
import requests
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from benchmarks.seeded import seeded_input
from benchmarks.serving import BYTE_FRAMES, Server, metric, post, query_for, started_server, tensor_in
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.io.pixels import to_frames
from halovae.models import Autoencoder, load_model

GOOD = ["pixels"] * 4 + ["frames"] * 4 + ["latents"] * 4 + ["mp4"] * 2 + ["sent file"]
BAD = ["not finite", "overflowing", "wrong shape", "oversized", "abandoned body", "abandoned wait", "abandoned answer"]
MOST_GROWTH = 1.05  # of memory, from the second quarter of the run to the last
MOST_MP4_ERROR = 0.02  # of a frame's brightness, on average; the codec is lossy
MOST_CALLS = 0.5  # into the VAE, for each still
LUMA = np.array([0.2126, 0.7152, 0.0722])
LATENT_SIZES = list(itertools.product((2, 3, 5, 8), (2, 6)))


class Served(NamedTuple):
    url: str  # that its routes start with
    model: Autoencoder
    tolerance: float
    calls_metric: str


class Case(NamedTuple):
    latents: Tensor
    decoded: Tensor
    frames: np.ndarray  # (T, H, W, 3) in [0, 1]
    pixels: Tensor
    encoded: Tensor  # the mean
    file: bytes  # a PNG or an MP4, whose sides are no multiples of the stride
    file_encoded: Tensor


class Usage(NamedTuple):
    """Of the server and its ranks together."""

    mebibytes: float
    threads: int
    descriptors: int


def make_case(model: Autoencoder, frames: int, latent_size: tuple[int, int], seed: int) -> Case:
    """Cases of one size differ by their seeds, so that an answer to the wrong client shows."""
    traits, generator = model.traits, torch.Generator().manual_seed(seed)
    size = (latent_size[0] * traits.stride, latent_size[1] * traits.stride)
    latents, pixels = (seeded_input(model, part, frames, size) for part in ("decoder", "encoder"))
    latents, pixels = (x + 0.1 * torch.randn(x.shape, generator=generator) for x in (latents, pixels))

    def mean_of(x: Tensor) -> Tensor:
        return model.run("encoder", x)[:, : traits.latent_channels]

    levels = ((pixels[0, :, :, :-1, :-1].clamp(-1, 1) + 1) * 127.5).byte()
    colours = functional.pad(levels / 255, (0, 1, 0, 1), "replicate")
    mean, std = (torch.tensor(each).view(-1, 1, 1, 1) for each in (traits.pixel_mean, traits.pixel_std))
    file, file_encoded = as_file(levels.movedim(0, -1).contiguous().numpy()), mean_of(((colours - mean) / std)[None])
    decoded = model.run("decoder", latents)
    return Case(latents, decoded, to_frames(traits, decoded[0]), pixels, mean_of(pixels), file, file_encoded)


def as_file(frames: np.ndarray) -> bytes:
    """Both kinds are lossless."""
    file = io.BytesIO()
    if len(frames) == 1:
        Image.fromarray(frames[0]).save(file, "PNG")
        return file.getvalue()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264rgb", 24, {"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def usage_of(server: Server) -> Usage:
    processes: list[psutil.Process] = [server.process, *server.process.children()]
    return Usage(
        sum(process.memory_info().rss for process in processes) / 2**20,
        sum(process.num_threads() for process in processes),
        sum(process.num_fds() for process in processes),
    )


def is_answered_rightly(served: Served, kind: str, case: Case) -> bool:
    decode, encode, tolerance = f"{served.url}/decode", f"{served.url}/encode", served.tolerance
    if kind == "pixels":
        return relative_error(tensor_in(post(decode, case.latents, output_type="pt")), case.decoded) < tolerance
    if kind == "latents":
        return relative_error(tensor_in(post(encode, case.pixels)), case.encoded) < tolerance
    if kind == "sent file":
        latents = tensor_in(requests.post(encode, case.file))
        return relative_error(latents if latents.ndim == 5 else latents.unsqueeze(2), case.file_encoded) < tolerance
    if kind == "frames":
        frames = tensor_in(post(decode, case.latents, **BYTE_FRAMES)).numpy() / 255
        return frames.shape == case.frames.shape and abs(frames - case.frames).max() < 0.5 / 255 + 10 * tolerance
    if kind == "mp4":
        with av.open(io.BytesIO(post(decode, case.latents, output_type="mp4").content), "r") as file:
            frames = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], np.float32) / 255
        return frames.shape == case.frames.shape and abs((frames - case.frames) @ LUMA).mean() < MOST_MP4_ERROR
    if kind == "not finite":
        return is_refused(post(decode, case.latents / 0, **BYTE_FRAMES), 400)
    if kind == "overflowing":  # only running it shows that, so it makes its batch fail
        return is_refused(post(decode, case.latents.sign() * 3e38, output_type="pt"), 400)
    if kind == "wrong shape":
        return is_refused(post(decode, case.latents[:, 1:].contiguous(), **BYTE_FRAMES), 400)
    if kind == "oversized":
        return is_refused(post(decode, torch.zeros(1, case.latents.shape[1], 1, 1, 4000), **BYTE_FRAMES), 413)
    is_still = case.latents.shape[2] == 1
    abandon(decode, kind, case.latents if is_still else case.latents.repeat(1, 1, 20, 1, 1))
    return True


def is_refused(answer: requests.Response, status: int) -> bool:
    return answer.status_code == status and bool(answer.json()["error"])


def abandon(url: str, kind: str, latents: Tensor) -> None:
    body, address = latents.numpy().tobytes(), urlsplit(url)
    with closing(http.client.HTTPConnection(address.netloc)) as connection:
        connection.putrequest("POST", f"{address.path}?{urlencode(query_for(latents, **BYTE_FRAMES), doseq=True)}")
        connection.putheader("Content-Length", str(len(body)))
        connection.endheaders(body[: len(body) // 2] if kind == "abandoned body" else body)
        if kind == "abandoned answer":
            connection.getresponse().close()
        else:
            time.sleep(0.05)


def served_as(server: Server, name: str, model: Autoencoder) -> Served:
    url, label = (f"{server.url}/{name}", f'{{bundle="{name}"}}') if name else (server.url, "")
    tolerance = TOLERANCES[requests.get(f"{url}/info").json()["dtype"]]
    return Served(url, model, tolerance, f"halovae_vae_calls_total{label}")


def mixed_plan(bundles: list[Served], count: int) -> list[tuple[Served, str, Case]]:
    """A third of the requests are stills of one size, so that there are batches among the rest."""
    choices, cases = random.Random(0), {}
    for served in bundles:
        lengths = (1,) if served.model.traits.time_stride is None else (1, 5, 17)
        mixed = [make_case(served.model, *size, seed=0) for size in itertools.product(lengths, LATENT_SIZES)]
        stills = [make_case(served.model, 1, LATENT_SIZES[-1], seed) for seed in range(1, 1 + len(mixed) // 2)]
        cases[served.url] = mixed + stills
    chosen = choices.choices(bundles, k=count)
    return [(served, choices.choice(GOOD + BAD), choices.choice(cases[served.url])) for served in chosen]


def wrong_kinds(clients: ThreadPoolExecutor, plan: list[tuple[Served, str, Case]]) -> list[str]:
    outcomes = [(kind, clients.submit(is_answered_rightly, served, kind, case)) for served, kind, case in plan]
    return [kind for kind, is_right in outcomes if not is_right.result()]


def has_grown(at_rest: list[Usage]) -> bool:
    quarter = len(at_rest) // 4
    early, late = (
        Usage(*map(statistics.median_high, zip(*span, strict=True)))
        for span in (at_rest[quarter : 2 * quarter], at_rest[-quarter:])
    )
    for name, before, after in zip(Usage._fields, early, late, strict=True):
        print(f"{name}: {before:.0f} in the second quarter, {after:.0f} in the last")
    has_more_handles = late.threads > early.threads or late.descriptors > early.descriptors
    return has_more_handles or late.mebibytes > MOST_GROWTH * early.mebibytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("--checkpoint", nargs="+", required=True, help="one for each bundle")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--stills", type=int, default=400, help="for each bundle, at the end")
    parser.add_argument("--clients", type=int, default=8)
    args, flags = parser.parse_known_args()
    if len(args.checkpoint) != len(args.bundles):
        parser.error("give one --checkpoint for each bundle")
    names = [""] if len(args.bundles) == 1 else [f"bundle{number}" for number in range(len(args.bundles))]
    words = [f"{name}={bundle}" if name else bundle for name, bundle in zip(names, args.bundles, strict=True)]
    models = [load_model(checkpoint).float() for checkpoint in args.checkpoint]

    wrong: Counter[str] = Counter()
    at_rest, shares_of_calls = [], []
    with started_server(words, flags) as server, ThreadPoolExecutor(args.clients) as clients:
        bundles = [served_as(server, name, model) for name, model in zip(names, models, strict=True)]
        plan, started = mixed_plan(bundles, args.requests), time.perf_counter()
        per_round = len(plan) // 20
        for start in range(0, len(plan), per_round):
            wrong.update(wrong_kinds(clients, plan[start : start + per_round]))
            time.sleep(0.5)  # for the last connections to close
            at_rest.append(usage_of(server))
        seconds, changes = time.perf_counter() - started, metric(server.url, "halovae_bundle_changes_total")
        print(f"{len(plan)} requests in {seconds:.0f} s: {dict(Counter(kind for _, kind, _ in plan))}")
        print(f"changes of bundle: {changes:.0f}")

        for served in bundles:
            stills = [make_case(served.model, 1, LATENT_SIZES[-1], seed) for seed in range(2 * args.clients)]
            calls_before = metric(server.url, served.calls_metric)
            plan = [(served, "pixels", case) for case in itertools.islice(itertools.cycle(stills), args.stills)]
            wrong.update(wrong_kinds(clients, plan))
            calls = metric(server.url, served.calls_metric) - calls_before
            print(f"{served.model.traits.title}: {len(plan)} stills from {args.clients} clients in {calls:.0f} calls")
            shares_of_calls.append(calls / len(plan))

    print(f"wrong answers: {dict(wrong) or 'none'}")
    return int(has_grown(at_rest) or bool(wrong) or not 0 < min(shares_of_calls) <= max(shares_of_calls) <= MOST_CALLS)


if __name__ == "__main__":
    sys.exit(main())
