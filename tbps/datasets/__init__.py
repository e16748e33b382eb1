"""Reading, checking and loading data sets."""
