"""The tuned route that `path_ed` takes on a CPU."""
