"""What users stored with the releases at commits 09b2e41, 640e7c2 and dd64ac5, or wrote against them, keeps working.

`record.py` makes each release's archive, and says what is in it.
"""
