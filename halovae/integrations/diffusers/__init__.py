"""halovae as the VAE of diffusers' pipelines."""
