"""Measurements of speed and memory, which `python -m experiments.benchmark` reports."""
