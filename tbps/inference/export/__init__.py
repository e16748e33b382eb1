"""Writes a model in the forms that others can use: for ONNX Runtime, for transformers, and its model card."""
