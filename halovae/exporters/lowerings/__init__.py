"""Says which operators each layer and function of a model becomes when no rewrite applies."""
