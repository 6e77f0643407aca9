"""`python -m valuetree`, which is what `accelerate launch -m valuetree` runs."""

import sys

from valuetree.cli import main

if __name__ == "__main__":
    sys.exit(main())
