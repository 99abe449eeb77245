"""The backends' names. The command line lists them in its help, so this module imports nothing."""

TENSORRT = "tensorrt"
TENSORRT_RTX = "tensorrt-rtx"
TRITON = "triton"
ONNXRUNTIME = "onnxruntime"
TORCH = "torch"

BACKEND_NAMES = (TENSORRT, TENSORRT_RTX, TRITON, ONNXRUNTIME, TORCH)
TENSORRT_MODULES = {TENSORRT: "tensorrt", TENSORRT_RTX: "tensorrt_rtx"}  # the Python module of each
OPTIMIZATION_LEVELS = range(6)  # of TensorRT's builder
