"""Speed and memory, as `ed-jax benchmark` measures them and `ed-jax plan` estimates them."""
