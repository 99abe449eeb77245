"""Small helpers that know nothing of VAEs."""
