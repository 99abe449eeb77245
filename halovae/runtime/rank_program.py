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
from halovae.runtime.opening import Options, open_handler
from halovae.runtime.ranks.bells import PipeBell
from halovae.runtime.ranks.link import Link
from halovae.runtime.ranks.own_ranks import Assignment, ready_key
from halovae.runtime.ranks.private_group import make_group, open_store
from halovae.runtime.requests.following import Follower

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
    link = Link(group, device, assignment.timeout, PipeBell([sys.stdin.buffer]))
    Follower(open_handler(assignment.bundle, link, Options(**assignment.options))).run()


def _end_with_the_parent(assignment: Assignment) -> NoReturn:
    """Works even if the parent is killed outright, and whatever this rank is waiting for."""
    while os.getppid() == assignment.parent:
        time.sleep(_POLL_SECONDS)
    shutil.rmtree(assignment.folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
