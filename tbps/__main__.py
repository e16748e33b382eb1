import sys

from tbps.cli import run_as_process

if __name__ == "__main__":
    sys.exit(run_as_process())
