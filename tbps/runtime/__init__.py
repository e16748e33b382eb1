"""Runs an ONNX export, with neither PyTorch nor transformers."""
