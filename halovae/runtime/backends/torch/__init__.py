"""The torch backend, which runs a stage's graph with PyTorch's operators."""
