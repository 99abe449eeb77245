"""A stand-in for CUDA, under which the code for GPUs runs on a CPU and is held to CUDA's rules.

A tensor "on a GPU" is a CPU tensor whose storage carries a record. Work runs as soon as it is enqueued, so values
never show a missing wait. The records do: each access is checked against all that its stream is sure to come after.
"""

from cuda_double.installation import paused, simulated_cuda
from cuda_double.machine import CudaFault, Machine, Settings

__all__ = ["CudaFault", "Machine", "Settings", "paused", "simulated_cuda"]
