"""One module a command, each with a `run` function. `tbps.cli` declares their flags."""
