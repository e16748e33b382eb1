"""Finding images by a sentence."""
