"""`python train.py` is `tbps train`."""

import sys

from tbps.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
