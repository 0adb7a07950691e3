"""The tuned routes. They are given `T` and the weights, and are tested against the plain route."""
