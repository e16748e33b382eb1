"""The search page and its routes."""
