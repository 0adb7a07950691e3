"""Measuring ED on many long paths.

`in_memory.estimate_ed` is a pure function, and `from_source.measure_ed` is a loop on the host.
Both take the same steps:

1. `models.py` surveys the model's outputs, and `sizes.py` decides how much to evaluate at once.
2. `probe.py` makes sure that the model is in inference mode.
3. `groups.py` draws a group of paths, `models.py` evaluates it, and `tally.py` fits each path.
   `routes.py` may let `smooth_paths.py` spare the model most of the nodes.
4. `summary.py` turns the tallies of all paths into an `estimate.EDEstimate`.
"""
