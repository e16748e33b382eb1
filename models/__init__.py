"""NAFS's import path for `tbps.models`."""
