"""What each layer and function of a model becomes in a graph."""
