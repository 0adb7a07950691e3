"""Measurements of speed and memory, which `ed-jax benchmark` reports."""
