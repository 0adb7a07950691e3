"""What a run stores, and the loop that fills its folder."""
