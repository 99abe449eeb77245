"""Runs a model on stand-ins for tensors, and records the stages and exchanges that each chunk needs."""
