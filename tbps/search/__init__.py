"""Indexes crops and footage with a model, and searches them. It needs no PyTorch."""
