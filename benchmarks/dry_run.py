"""Runs the real executor and the triton backend on torch's meta device, and notes each launch instead of making it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.runtime.backends.triton.backend import Triton
from halovae.runtime.execution.executor import Executor
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.ranks.link import Link

_META = torch.device("meta")
_NO_WORK = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


@dataclass
class Launch:
    """Of a Triton kernel, or else of a torch operator, which has a result."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kernel: Any = None
    result: Any = None


class DryRun:
    def __init__(self, bundle: Bundle) -> None:
        with (
            mock.patch("halovae.runtime.backends.triton.backend.require_triton"),
            mock.patch("halovae.runtime.backends.triton.check.check_kernels"),
        ):
            self.backend = Triton("triton", bundle, _META)
        self.manifest = bundle.manifest
        self._executor = Executor(bundle.manifest, self.backend, Link(None, _META, timeout=1), budget=2**50)

    def launches(self, part: PartName, size: tuple[int, int], batch: int = 1) -> list[list[Launch]]:
        """Returns the launches of each of the part's programs, on frames of `size` pixels."""
        executor, traits, dtype = self._executor, self.manifest.traits, getattr(torch, self.manifest.dtype)
        rows, columns = traits.latent_size(size)
        plan = executor.plan(executor.plan_request(part, Geometry(rows, columns, batch=batch), still=False), None)
        scale = traits.input_scale(part)
        by_program: list[list[Launch]] = []
        not_finite = torch.empty(1, dtype=torch.int32, device=_META)
        with closing(executor.open(plan)) as state:
            for program in plan.programs:
                shape = (batch, traits.input_channels(part), program.input_frames, rows * scale, columns * scale)
                source = torch.empty(shape, dtype=dtype, device=_META)
                result = source.new_empty(batch, *state.result_shape(rows))
                executor.prepare(state)
                by_program.append([])
                with noting(by_program[-1].append):
                    if failure := executor.run(state, source, result, not_finite):
                        raise failure
        return by_program


@contextmanager
def noting(note: Callable[[Launch], object]) -> Iterator[None]:
    def run(kernel: Any, *args: Any, grid: object, warmup: bool, **kwargs: Any) -> None:
        note(Launch(kernel.fn.__name__, args, kwargs, kernel))

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(InterpretedFunction, "run", run),
        _Attention(note),
        _Operators(note),
    ):
        yield


class _Operators(TorchDispatchMode):
    def __init__(self, note: Callable[[Launch], object]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = function.overloadpacket.__name__, function(*args, **(kwargs or {}))
        if name == "convolution":  # cuDNN keeps its operands' layout, and the meta device does not
            result = result.contiguous(memory_format=torch.channels_last)
        uploads_table = name == "_to_copy" and result.dtype == torch.int64  # once for each size, not in every chunk
        if not function.is_view and name not in _NO_WORK and not uploads_table:
            self.note(Launch(name, args, kwargs or {}, result=result))
        return result


class _Attention(torch.overrides.TorchFunctionMode):
    """The meta device has no fused attention. That is one launch, and its result lies token by token."""

    def __init__(self, note: Callable[[Launch], object]) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        queries: Tensor = args[0]
        result = queries.new_empty(queries.transpose(1, 2).shape).transpose(1, 2)
        self.note(Launch("attention", args, {}, result=result))
        return result
