"""What the tracer checks while it runs a model."""
