"""Finding images by a sentence. This package works on NumPy arrays and an `Embedder`, and needs no PyTorch."""
