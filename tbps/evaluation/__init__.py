"""The evaluator and its metrics."""
