"""What a run stores, and the `Trainer` that fills its folder."""
