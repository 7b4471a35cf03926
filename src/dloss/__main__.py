"""`python -m dloss`, the same as the `dloss` command."""

import sys

from dloss.cli import main

if __name__ == "__main__":
    sys.exit(main())
