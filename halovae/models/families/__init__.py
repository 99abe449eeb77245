"""One module for each family of VAEs. The registry finds them by itself."""
