"""How a command ends when the system is against it, in processes of their own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import TINY, slow

from halovae._util import signals
from halovae.cli.exits import guarded
from halovae.errors import InputError

RUN_EACH = "import json, sys; from halovae.cli import main; print([main(words) for words in json.loads(sys.argv[1])])"
SIGNAL_IN_A_FINALISER = """
import signal, sys, time
from halovae.cli.exits import guarded

class Signalling:
    def __del__(self):
        signal.raise_signal(signal.Signals[sys.argv[1]])

def command():
    Signalling()
    for _ in range(6000):
        time.sleep(0.01)
    return 0

sys.exit(guarded(command))
"""
WITHOUT_ROOTS_POWERS = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def test_folders_that_cannot_be_entered(bundle, tmp_path):
    closed, z = tmp_path / "closed", tmp_path / "z.npy"
    np.save(z, np.zeros((1, 4, 1, 2, 2), np.float32))
    shutil.copytree(bundle, closed / "bundle")
    closed.chmod(0)
    read_only = tmp_path / "read-only.png"
    read_only.touch(0o444)
    decode = ["decode", bundle, "--latent-space", "vae", "--backend", "torch"]
    commands = [
        (3, ["inspect", closed]),
        (3, ["prune", closed / "bundle"]),
        (3, ["export", closed, "-o", tmp_path / "out"]),
        (3, ["export", closed / "vae.safetensors", "-o", tmp_path / "out"]),
        (3, ["export", TINY, "-o", tmp_path / "out", "--config", closed / "config.json"]),
        (8, ["export", TINY, "-o", closed / "out"]),
        (3, ["encode", bundle, closed, "-o", tmp_path / "out.npy"]),
        (3, ["encode", bundle, closed / "in.mp4", "-o", tmp_path / "out.npy"]),
        (3, [*decode, closed / "z.npy", "-o", tmp_path / "out.png"]),
        (3, [*decode, z, "-o", tmp_path / "out.mp4", "--audio-from", closed / "in.mp4"]),
        (8, [*decode, z, "-o", closed / "out.mp4"]),
        (8, [*decode, z, "-o", closed / "frames"]),
        (8, [*decode, z, "-o", closed]),
        (8, [*decode, z, "-o", read_only]),
        (3, ["validate", bundle, "--checkpoint", closed]),
        (8, ["validate", bundle, "--checkpoint", TINY, "--size", "8x8", "--frames", 1, "--report", closed / "report"]),
        (8, ["demo", "-o", closed / "demo"]),
    ]
    lines = [[*map(str, words), "--quiet"] for _, words in commands]
    prefix = WITHOUT_ROOTS_POWERS if os.geteuid() == 0 else []
    done = subprocess.run([*prefix, sys.executable, "-c", RUN_EACH, json.dumps(lines)], capture_output=True, text=True)
    closed.chmod(0o700)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [code for code, _ in commands], done.stderr
    errors = done.stderr.splitlines()
    assert len(errors) == len(commands) and all("Permission denied" in line or "read-only" in line for line in errors)


def start_a_long_decode(bundle, folder, *flags, prefix=()):
    """Returns the process, once it has begun to write."""
    np.save(folder / "z.npy", np.zeros((1, 4, 20000, 2, 2), np.float32))
    words = ["decode", bundle, folder / "z.npy", "-o", folder / "out.mp4", "--latent-space", "vae", "-q", *flags]
    command = [*prefix, sys.executable, "-m", "halovae", *map(str, words), "--device", "cpu", "--backend", "torch"]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    while not list(folder.glob(".*partial*")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    return process


@pytest.mark.parametrize("flags", [pytest.param((), id="one rank"), slow(("--gpus", 2), id="two ranks")])
def test_a_closed_terminal_leaves_no_partial_file(bundle, tmp_path, flags):
    process = start_a_long_decode(bundle, tmp_path, *flags, prefix=["env", "--default-signal=HUP"])
    process.send_signal(signal.SIGHUP)
    _, printed = process.communicate(timeout=120)
    assert process.returncode == 130 and b"Traceback" not in printed
    assert [path.name for path in tmp_path.iterdir()] == ["z.npy"]


@pytest.mark.exhaustive
def test_under_nohup_a_command_goes_on(bundle, tmp_path):
    process = start_a_long_decode(bundle, tmp_path, prefix=["nohup"])
    process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(timeout=2)
    process.terminate()
    process.communicate(timeout=120)
    assert process.returncode == 130 and [path.name for path in tmp_path.iterdir()] == ["z.npy"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_standard_output_on_a_full_disk(bundle):
    command = '"$0" -m halovae inspect "$1" --json > /dev/full'
    done = subprocess.run(["sh", "-c", command, sys.executable, bundle], capture_output=True, text=True)
    assert done.returncode == 8
    assert done.stderr == "halovae: error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize(
    ("name", "ctrl_c"), [("SIGINT", "--default-signal=INT"), ("SIGTERM", "--ignore-signal=INT")], ids=["Ctrl-C", "TERM"]
)
def test_a_signal_that_lands_in_a_finaliser_ends_the_command(name, ctrl_c):
    done = subprocess.run(["env", ctrl_c, sys.executable, "-c", SIGNAL_IN_A_FINALISER, name], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_a_signal_that_lands_in_a_finaliser_prints_no_traceback(monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_TO_LEAVE_A_FINALISER", 3600)  # these commands end before the repeat
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: reported.append(unraisable.exc_type))

    class Raising:
        def __init__(self, kind):
            self.kind = kind

        def __del__(self):
            raise self.kind

    def command():
        Raising(KeyboardInterrupt), Raising(ValueError)
        return 0

    def failing_command():
        _freed_with_the_error = Raising(KeyboardInterrupt)
        raise InputError("bad")

    assert guarded(command) == 0 and guarded(failing_command) == 3 and reported == [ValueError]
