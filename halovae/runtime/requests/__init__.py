"""Takes one call to `encode` or `decode` from its input to its result, chunk by chunk."""
