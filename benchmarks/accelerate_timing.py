"""Times `accelerate` with an empty cache and with a full one, and what a release adds to the next decode."""

import argparse
import os
import tempfile
from types import SimpleNamespace

import halovae
from benchmarks.released import DIFFUSERS_MODULES
from benchmarks.seeded import seeded, seeded_input
from halovae.runtime.ranks.processes import resolve_device
from halovae.tools.measuring import seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=DIFFUSERS_MODULES)
    parser.add_argument("--backend")
    args = parser.parse_args()
    model, module = seeded(args.model)
    device, pipe = resolve_device(None), SimpleNamespace()

    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for run in ("first", "second"):
            pipe.vae = module
            print(f"{run} run: {seconds(lambda: halovae.accelerate(pipe, backend=args.backend), device):.1f} s")

        vae, latents = pipe.vae.vae, seeded_input(model, "decoder", frames=9, size=(64, 64))
        vae.decode(latents)
        loaded = seconds(lambda: vae.decode(latents), device)
        vae.release()
        released = seconds(lambda: vae.decode(latents), device)
        print(f"a release adds {released - loaded:.1f} s to the next decode, on {vae.backend}")


if __name__ == "__main__":
    main()
