"""An earlier import path, kept for programs that use it."""

from tbps.methods.nafs.local_scoring import CAPTION_BLOCK, IMAGE_BLOCK, attention_weights, local_score

__all__ = ["CAPTION_BLOCK", "IMAGE_BLOCK", "attention_weights", "local_score"]
