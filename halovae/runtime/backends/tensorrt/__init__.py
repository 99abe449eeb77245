"""TensorRT and TensorRT-RTX, which run the engines that `halovae build` made. One backend drives both."""
