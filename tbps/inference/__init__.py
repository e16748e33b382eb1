"""Models for use: images and sentences in, vectors out, with PyTorch or with ONNX Runtime."""
