"""From a model to a bundle, and from a bundle to TensorRT engines."""
