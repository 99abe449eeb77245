"""Two ways to run Triton's kernels on CPU tensors, in a process that also has Triton's compiler.

The interpreter starts at once, and is slow on large tensors. The PTX executor needs each kernel compiled first, and
runs what a GPU would run.
"""

import dataclasses
import importlib
import pkgutil
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import triton
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from benchmarks.ptx_on_cpu import running_ptx
from halovae.runtime.backends.triton import kernels as package
from halovae.runtime.backends.triton.kernels import common

# Triton's compiler, or a kernel, that is first imported while Triton interprets would keep the interpreter's functions.
importlib.import_module("triton.compiler.code_generator")
_MODULES = [
    importlib.import_module(f"{package.__name__}.{module.name}") for module in pkgutil.iter_modules(package.__path__)
]

_interpreted = cache(interpreter.InterpretedFunction)


def forget_compiled_kernels():
    """Empties Triton's cache in memory."""
    for module in _MODULES:
        for kernel in vars(module).values():
            if isinstance(kernel, JITFunction):
                kernel.device_caches.clear()


@contextmanager
def compiled_on_the_cpu():
    with running_ptx(), mock.patch("halovae.runtime.backends.triton.backend.require_triton"):
        yield


@contextmanager
def interpreting(blocks_of_a_gpu=False):
    """Does within the block what TRITON_INTERPRET=1 does to a whole process."""

    def launch(kernel, *args, **kwargs):
        return _interpreted(kernel.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    with (
        mock.patch.object(type(triton.knobs.runtime), "interpret", True),
        mock.patch.object(common, "BLOCK_GROWTH", 1 if blocks_of_a_gpu else common.INTERPRETERS_GROWTH),
        mock.patch.multiple(JITFunction, run=launch, __call__=call),
        _without_idle_work(),
    ):
        yield


@contextmanager
def _without_idle_work():
    """None of this changes what a kernel computes or checks."""
    builder = interpreter.interpreter_builder
    with ExitStack() as stack:
        # It repeats each integer operation in 64 bits, for an assertion that it makes only in debug mode.
        stack.enter_context(
            mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        )
        # It patches the whole language again for each launch, and for each function that a kernel calls.
        for function in (common.silu, triton.language.zeros):  # their modules know the language by different names
            stack.callback(interpreter._patch_lang(function.fn).restore)
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()))
        stack.enter_context(_types_remembered())
        yield


@contextmanager
def _types_remembered():
    """For every value it works out a block's type, its shape and its type in NumPy anew. A type's name settles all."""
    numpy_type, make_type, make_tensor = interpreter._get_np_dtype, core.block_type.__init__, core.tensor.__init__
    numpy_types, types, tensors = {}, {}, {}

    def remembered_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    def remembered_type(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def remembered_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    with (
        mock.patch.object(interpreter, "_get_np_dtype", remembered_numpy_type),
        mock.patch.object(core.block_type, "__init__", remembered_type),
        mock.patch.object(core.tensor, "__init__", remembered_tensor),
    ):
        yield
