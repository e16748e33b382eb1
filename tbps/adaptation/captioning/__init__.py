"""Writes captions for crops that nobody described."""
