"""What the server adds to a decode, how soon a long clip's first frames arrive, and what batches of stills gain.

A VAE in this process and one in the server take turns. A request is timed until the client has its last byte.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

import halovae
from benchmarks.serving import BYTE_FRAMES, metric, post, started_server
from halovae._util.quantities import parse_size
from halovae.tools.measuring import seconds

# What a client asks for, and the `output` of the call that does the same work.
FORMS: dict[str, tuple[dict[str, Any], Any]] = {
    "pixels": ({"output_type": "pt"}, "float"),
    "uint8 frames": (BYTE_FRAMES, "uint8"),
    "MP4": ({"output_type": "mp4"}, "uint8"),
}
HOST = torch.device("cpu")  # every result ends here, so the clock need not wait for a GPU


def fetch(url: str, latents: Tensor, parameters: dict[str, Any]) -> None:
    answer = post(f"{url}/decode", latents, **parameters)
    answer.raise_for_status()
    for _ in answer.iter_content(2**20):
        pass


def busy_seconds(url: str) -> float:
    return metric(url, "halovae_busy_seconds_total")


def one_round(call: Callable[[], object], url: str, latents: Tensor, parameters: dict[str, Any]) -> tuple[float, ...]:
    """Returns the call's seconds, the request's, their ratio, and the request's seconds in which the VAE was idle."""
    local, busy_before = seconds(call, HOST), busy_seconds(url)
    served = seconds(partial(fetch, url, latents, parameters), HOST)
    return local, served, served / local, served - (busy_seconds(url) - busy_before)


def first_and_last(url: str, latents: Tensor, parameters: dict[str, Any], frame_bytes: int) -> tuple[float, float]:
    """Returns the seconds until one whole frame has come, and until all have."""
    started, received, first = time.perf_counter(), b"", None
    for part in post(f"{url}/decode", latents, **parameters).iter_content(min(frame_bytes, 2**16)):
        if first is None:
            received += part
            is_mp4 = parameters["output_type"] == "mp4"
            has_a_frame = received.count(b"moof") > 1 if is_mp4 else len(received) >= frame_bytes
            first = time.perf_counter() - started if has_a_frame else None
    assert first is not None
    return first, time.perf_counter() - started


def stills_at_once(url: str, still: Tensor, clients: int, rounds: int) -> tuple[float, float]:
    """Returns the requests a second, and the calls into the VAE for each request."""

    def send_in_turn(client: int) -> None:
        for _ in range(rounds):
            fetch(url, still, BYTE_FRAMES)

    calls_before, started = metric(url, "halovae_vae_calls_total"), time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(send_in_turn, range(clients)))
    rate = clients * rounds / (time.perf_counter() - started)
    return rate, (metric(url, "halovae_vae_calls_total") - calls_before) / (clients * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--size", type=parse_size, default=(128, 128))
    parser.add_argument("--frames", type=int, default=9)
    parser.add_argument("--long-frames", type=int, default=241)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    with halovae.load(args.bundle) as vae, started_server([args.bundle], []) as server:
        url, traits = server.url, vae.info.traits
        short, long = (
            torch.randn(traits.input_shape("decoder", traits.latent_frames(frames), traits.latent_size(args.size)))
            for frames in (args.frames, args.long_frames)
        )
        print("| Answer | In the process, s | Through the server, s | Added | Outside the VAE, ms |")
        print("|---|---|---|---|---|")
        for name, (parameters, output) in FORMS.items():
            call = partial(vae.decode, short, device="cpu", output=output)
            _, *rounds = [one_round(call, url, short, parameters) for _ in range(1 + args.rounds)]
            local, served, ratio, outside = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {local:.2f} | {served:.2f} | {ratio - 1:+.1%} | {outside * 1000:.0f} |", flush=True)

        for name in ("uint8 frames", "MP4"):
            first, last = first_and_last(url, long, FORMS[name][0], 3 * args.size[0] * args.size[1])
            print(f"{name}: the first of {args.long_frames} after {first:.2f} s of {last:.1f} s, or {first / last:.1%}")

        still = short[:, :, 0].contiguous()
        for clients in (1, 8):
            stills_at_once(url, still, clients, args.rounds)  # each size of batch is planned once
            rate, calls = stills_at_once(url, still, clients, args.rounds)
            print(f"stills from {clients} at once: {rate:.1f} a second, in {calls:.2f} calls into the VAE for each")


if __name__ == "__main__":
    main()
