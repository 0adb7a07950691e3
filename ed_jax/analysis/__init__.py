"""Measures, evaluates, predicts with and exports finished runs, and measures pretrained models."""
