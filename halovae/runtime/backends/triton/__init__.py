"""The triton backend: Triton kernels run the fused operators, and cuDNN and cuBLAS do the products between them.

Each kernel has a file, which holds the kernel and then its launcher. docs/triton.md gives an overview.
"""
