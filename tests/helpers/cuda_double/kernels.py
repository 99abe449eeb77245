"""Triton's kernels, which run as their PTX. As on a GPU, a launch goes to the current device's current stream."""

from benchmarks.ptx_on_cpu import Driver, Launcher
from cuda_double.machine import Machine, unobserved
from cuda_double.memory import gpu_of


class _Launcher(Launcher):
    def launch(self, grid, arguments):
        machine = Machine.active
        stream = machine.current_stream(machine.gpu())
        with unobserved():
            tensors = self.tensors_among(arguments)
            if any(gpu_of(tensor) is not stream.gpu for tensor in tensors):
                machine.fail(f"{self.name} is launched on {stream.gpu.device}, with a tensor that is elsewhere")
            if stream.capture is None:
                super().launch(grid, arguments)
            else:
                stream.capture.add(super().launch, grid, arguments)
            machine.enqueue(stream, self.name, tensors, [tensors[index] for index in self.written])


class SimulatedDriver(Driver):
    launcher_type = _Launcher

    def get_current_device(self):
        return f"simulated SM{self.sm}"
