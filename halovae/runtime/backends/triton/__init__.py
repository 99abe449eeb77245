"""Hand-written Triton kernels for the fused operators, around cuDNN's and cuBLAS' products."""
