"""TensorRT's runtime, behind calls that raise when they fail. Its own mostly return None or False."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from halovae.bundle.dtypes import DTYPES
from halovae.bundle.manifest import Stage
from halovae.errors import BackendError
from halovae.runtime.backends.tensorrt.library import call_with_errors, logger_for, tensor_format


class Owned:
    """An object of TensorRT's, and the objects that must outlive it, each before its own owner."""

    def __init__(self, handle: Any, owners: list[Any]) -> None:
        # Attributes are destroyed in the order in which they are set, and a list's items from the last to the first.
        self.handle = handle
        self._owners = owners[::-1]


class Runtime:
    """Loads engines and starts their contexts.

    Contexts refer to this and not to the backend, which refers to them. With such a cycle, the garbage collector could
    destroy the runtime before its engines.
    """

    def __init__(self, name: str, trt: Any) -> None:
        self.trt = trt
        self._name = name
        self._runtime = trt.Runtime(logger_for(trt))

    def load_engine(self, path: Path, stage: Stage) -> Any:
        """Returns the engine in a file, once its ports are known to have the types and layouts that `stage` needs."""
        engine = self.call(f"load {path}", self._runtime.deserialize_cuda_engine, path.read_bytes())
        for port, spec in stage.ports.items():
            found = (engine.get_tensor_dtype(port).name, engine.get_tensor_format(port).name)
            expected = (DTYPES[spec.dtype].tensorrt, tensor_format(self.trt, spec).name)
            if found != expected:
                raise BackendError(f"{port} of {path} must be {expected}, found {found}")
        return engine

    def create_context(self, engine: Any, title: str) -> Owned:
        """Returns a context that has no scratch of its own."""
        strategy = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return Owned(self.call(f"start {title}", engine.create_execution_context, strategy), owners=[engine, self])

    def check_engines(self, paths: Sequence[Path], rebuild_command: str) -> None:
        """Raises BackendError if a build's engines cannot run here. Regular TensorRT cannot tell until they load."""

    def note_new_shapes(self) -> None:
        """Is told that an engine has run on shapes that it had not run on."""

    def save_kernels(self) -> None:
        """Keeps what has been compiled since the last call. Regular TensorRT's engines compile nothing."""

    def release(self) -> None:
        """Lets go of all that keeps an engine alive."""

    def call(self, action: str, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method that fails by returning None or False. `action` says what it does, for the message."""
        result, errors = call_with_errors(method, *args)
        if result is None or result is False:
            raise self._failure(action, errors)
        return result

    def call_checking_log(self, action: str, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method whose failure shows only as an error in the log."""
        result, errors = call_with_errors(method, *args)
        if errors:
            raise self._failure(action, errors)
        return result

    def _failure(self, action: str, errors: list[str]) -> BackendError:
        reason = "; ".join(errors) if errors else "it gave no reason"
        return BackendError(f"{self._name} could not {action}: {reason}")
