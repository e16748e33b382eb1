"""What a release wrote and offered. `record.py` makes these files, and `test_release.py` holds today's code to them."""
