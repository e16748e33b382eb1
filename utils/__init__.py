"""NAFS's import path for `tbps.utils`."""
