"""`encode-all` on a large data set, beside `encode` of each item, and again with three kills on the way.

python -m tests.soak.data_set BUNDLE
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

import halovae
from benchmarks.data_sets import write_clips, write_pictures
from halovae.bundle.dtypes import dtype_name
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.io.latents.reader import open_latents

KILLS = 3


def files_of(folder):
    return {
        path.relative_to(folder): path
        for path in folder.rglob("*")
        if path.is_file() and path.parent.name != ".halovae"
    }


def kill_midway(command, out, count):
    """Kills the command once `out` has that many files, and reads every one."""
    with subprocess.Popen(command) as process:
        while len(list(out.rglob("*.safetensors"))) < count:
            assert process.poll() is None, "it ended before it could be killed"
            time.sleep(random.random() / 20)
        process.kill()
    print(f"killed at {len([load_file(path) for path in out.rglob('*.safetensors')])} whole files")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--pictures", type=int, default=2000)
    parser.add_argument("--clips", type=int, default=50)
    args, flags = parser.parse_known_args()  # the others go to the run that is killed
    with tempfile.TemporaryDirectory() as name, halovae.load(args.bundle) as vae:
        data, whole, resumed, single = (Path(name, each) for each in ("data", "whole", "resumed", "z.safetensors"))
        sources = [*write_pictures(data, args.pictures), *write_clips(data, args.clips)]
        command = [sys.executable, "-m", "halovae", "encode-all", args.bundle, data, "-o"]
        subprocess.run([*command, whole], check=True)
        worst = 0.0
        for source in sources:
            ours = whole / f"{source.relative_to(data)}.safetensors"
            halovae.encode_file(vae, source, single)
            assert open_latents(ours).provenance == open_latents(single).provenance, source
            worst = max(worst, relative_error(load_file(ours)["latents"], load_file(single)["latents"]))
        print(f"{len(sources)} items; the largest difference from `encode` is {worst:.1e}")
        assert worst < TOLERANCES[dtype_name(vae.encoder_dtype)]

        for count in (args.clips // 2, *(len(sources) * kill // KILLS for kill in range(1, KILLS))):
            kill_midway([*command, resumed, *flags], resumed, count)
        subprocess.run([*command, resumed, *flags], check=True)
        expected, found = files_of(whole), files_of(resumed)
        assert found.keys() == expected.keys() and len(found) == len(sources)
        others = [name for name in found if found[name].read_bytes() != expected[name].read_bytes()]
        print(f"after {KILLS} kills, {len(found) - len(others)} of {len(found)} files have the same bytes")
        for name in others:  # on a GPU, the rounding depends on the batch
            error = relative_error(*(load_file(files[name])["latents"] for files in (found, expected)))
            assert error < TOLERANCES[dtype_name(vae.encoder_dtype)], name


if __name__ == "__main__":
    main()
