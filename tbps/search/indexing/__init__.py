"""What `tbps index` does: it brings together an index, its model and its detector."""
