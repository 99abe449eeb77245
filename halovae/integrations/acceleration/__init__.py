"""Takes a host's own VAE to a loaded one: exports it into a cache, builds engines, and checks the result."""
