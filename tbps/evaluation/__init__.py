"""Scores models on a split or on whole frames, and reports on runs and compares them."""
