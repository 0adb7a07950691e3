"""Data: sources of labelled examples, their augmentation, and loading in batches."""
