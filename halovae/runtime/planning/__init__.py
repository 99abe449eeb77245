"""Decides how a request is divided, what each rank does, and how much memory that takes. It touches no tensor."""
