"""NAFS's import path for `tbps.datasets`."""
