"""`python -m tshard`, and so `torchrun -m tshard`."""

import sys

from tshard.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
