"""The command line."""

from valuetree.cli.entry import main

__all__ = ["main"]
