"""Switches TF32 off for a while. torch's settings for that belong to the whole process, so threads share them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

_SETTINGS = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]


@dataclass
class _Users:
    lock: threading.Lock = field(default_factory=threading.Lock)
    count: int = 0
    precisions_before: list[str] = field(default_factory=list)


_users = _Users()


@contextmanager
def full_precision() -> Iterator[None]:
    """Makes cuDNN and cuBLAS compute in true float32. By default, cuDNN rounds its operands to ten bits (TF32).

    The first thread to enter changes the settings, and the last to leave puts them back.
    """
    with _users.lock:
        if _users.count == 0:
            _users.precisions_before = [setting.fp32_precision for setting in _SETTINGS]
            for setting in _SETTINGS:
                setting.fp32_precision = "ieee"
        _users.count += 1
    try:
        yield
    finally:
        with _users.lock:
            _users.count -= 1
            if _users.count == 0:
                for setting, precision in zip(_SETTINGS, _users.precisions_before, strict=True):
                    setting.fp32_precision = precision
