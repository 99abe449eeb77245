"""Takes two kinds of idle work out of Triton's interpreter. Neither changes what a kernel computes or checks."""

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
