"""ONNX Runtime's provider for the CPU."""

import ctypes
import os
import sys
import weakref
from typing import Any

import torch

from halovae.runtime.backends.onnxruntime.sessions import session_options

_ARENA_BYTES = 2**31 - 2**20

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def renew_arena(ort: Any) -> None:
    """Registers a new arena for the sessions to come. The one before is freed with the last session that uses it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    # In one large region freed blocks can merge, and pages that are never touched cost nothing.
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"initial_chunk_size_bytes": _ARENA_BYTES}))


def open_session(ort: Any, path: str) -> Any:
    options = session_options(ort, threads=torch.get_num_threads())
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
    _sessions.add(session)
    return session


def _never_destroy_inherited_sessions() -> None:
    """A session waits for its threads as it is destroyed, and a forked process has none of them. It can still run."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # a list of them would be emptied at the exit


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_never_destroy_inherited_sessions)
