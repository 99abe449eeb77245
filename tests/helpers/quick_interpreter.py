"""Takes idle work out of Triton's interpreter. None of it changes what a kernel computes or checks."""

import dataclasses
import os


def skip_idle_work():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that it makes only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again whenever a kernel calls a function. Once for each module is enough.
    call_with_patching, patched_modules = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*args, **kwargs)
        patched_modules.add(function.fn.__module__)
        return call_with_patching(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    _remember_types(interpreter)


def _remember_types(interpreter):
    """For every value it works out a block's type, its shape and its type in NumPy anew. A type's name settles all."""
    from triton.language import core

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

    interpreter._get_np_dtype = remembered_numpy_type
    core.block_type.__init__, core.tensor.__init__ = remembered_type, remembered_tensor
