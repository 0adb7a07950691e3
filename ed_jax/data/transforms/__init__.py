"""From a source of examples to batches on the devices."""
