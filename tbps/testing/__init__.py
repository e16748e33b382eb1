"""What `tbps test` does: opens a model and a split, scores them, and writes the result."""
