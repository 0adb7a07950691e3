"""The method, with one module for each step of docs/method.md. It needs only jax, numpy and chex.

Start at `penalty.py`, which composes the steps. The three folders are not needed to follow it:

- `checks/` refuses wrong arguments and misused models, before and after the method.
- `kernels/` holds faster routes to the same numbers.
- `measuring/` runs the method on many long paths, in bounded memory and on several devices.
"""
