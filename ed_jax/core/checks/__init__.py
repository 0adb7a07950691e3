"""Checks of the arguments, and of a user's model.

A check never refuses a correct model and never changes one. Where it cannot be sure, it lets the
model through. Checks of values return a `Flaw`, because they cannot raise under `jax.jit`.
"""
