"""`python test.py` is `tbps test`."""

import sys

from tbps.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
