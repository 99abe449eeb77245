"""The Triton kernels, and the functions that launch them. A kernel's file holds the kernel and then its launcher."""
