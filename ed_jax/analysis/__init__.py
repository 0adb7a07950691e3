"""Measuring the models of finished runs, and pretrained ones."""
