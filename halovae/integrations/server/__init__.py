"""`halovae serve`: a VAE behind Hugging Face's remote VAE protocol."""
