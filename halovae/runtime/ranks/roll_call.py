"""Finds the rank that a round over gloo has failed on. A collective's error does not say."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_TAG = 0


def silent_peers(group: dist.ProcessGroup, peers: Sequence[int], seconds: float) -> list[int]:
    """Calls every peer, and returns those that do not call back. The healthy ones have failed too, and do the same."""
    silent = set()
    calls: list[tuple[int, Any]] = []
    for peer in peers:
        try:
            calls.append((peer, group.recv([torch.empty(1, device="cpu")], peer, _TAG)))
            calls.append((peer, group.send([torch.ones(1, device="cpu")], peer, _TAG)))
        except RuntimeError:
            silent.add(peer)
    deadline = time.monotonic() + seconds
    for peer, work in calls:
        try:
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
        except RuntimeError:
            silent.add(peer)
    return sorted(silent)
