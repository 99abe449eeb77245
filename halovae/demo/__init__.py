"""A toy SeedVR2, and a short tour of halovae with it."""
