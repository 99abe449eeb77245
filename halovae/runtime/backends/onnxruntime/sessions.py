"""What ONNX Runtime's sessions have in common on every device.

`ort` is the module `onnxruntime`, which may be absent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from halovae.errors import AllocationError, BackendError

LOG_ERRORS_ONLY = 3


def session_options(ort: Any, threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = LOG_ERRORS_ONLY
    options.enable_mem_pattern = False  # it would keep a pattern for every size that a service ever sees
    options.intra_op_num_threads = threads
    # All sessions share the arena that is registered. Otherwise each would keep its own peak of memory.
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Each session has threads of its own. If they kept spinning after a run, they would slow the next stage's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


@contextmanager
def halovae_errors(what_failed: str) -> Iterator[None]:
    """Turns an error of ONNX Runtime into one of halovae's."""
    try:
        yield
    except Exception as error:  # its exception types share no base
        reason = " ".join(str(error).split())
        if "allocate" in reason or "bad_alloc" in reason:
            raise AllocationError(f"{what_failed} for want of memory; state a lower `memory`") from error
        raise BackendError(f"{what_failed}: {reason}") from error
