"""The triton backend: Triton kernels run the fused operators, and cuDNN and cuBLAS do the products between them.

`passes` change a stage's steps, and `kernels` run them. docs/triton.md gives an overview.
"""
