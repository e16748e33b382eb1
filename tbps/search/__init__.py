"""Keeps the tracks that footage gives with the vectors that encoders give, and ranks them. It needs no PyTorch."""
