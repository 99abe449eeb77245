"""The program of a rank that `load(gpus=N)` has started."""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import torch

from halovae._util.signals import ignore_termination
from halovae.errors import HalovaeError
from halovae.runtime.ranks.processes import Assignment, PipeWakeup, make_group, open_store, ready_key
from halovae.runtime.ranks.protocol import Link
from halovae.runtime.ranks.transport import Transport
from halovae.runtime.streams import Follower
from halovae.runtime.vae import LoadOptions, open_runtime

_POLL_SECONDS = 0.2


def main() -> NoReturn:
    ignore_termination()
    assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
    threading.Thread(target=_end_with_the_parent, args=(assignment,), daemon=True).start()
    with suppress(HalovaeError):  # rank 0 raises it too
        _follow(assignment)
    _end_with_the_parent(assignment)  # or be killed by it


def _follow(assignment: Assignment) -> None:
    device = torch.device(assignment.device)
    torch.set_num_threads(assignment.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = open_store(Path(assignment.folder))
    store.set(ready_key(assignment.rank), "yes")
    group = make_group(store, assignment.rank, assignment.size, device, assignment.timeout)
    link = Link(Transport(group, device, assignment.timeout), PipeWakeup([sys.stdin.buffer]))
    Follower(open_runtime(assignment.bundle, link, LoadOptions(**assignment.options))).run()


def _end_with_the_parent(assignment: Assignment) -> NoReturn:
    """Ends this process once its parent has gone, even if that was killed outright, and whatever it is waiting for."""
    while os.getppid() == assignment.parent:
        time.sleep(_POLL_SECONDS)
    shutil.rmtree(assignment.folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
