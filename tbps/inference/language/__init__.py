"""Reads an English description of a person: what it rules out, what it claims, and whether a picture fits it."""
