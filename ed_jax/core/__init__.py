"""The method: one module for each of its steps. Needs only jax, numpy and chex."""
