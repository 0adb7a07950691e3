"""One page that shows a model's ED: what is read of the model, its figures, and its HTML."""
