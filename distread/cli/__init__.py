"""The command line."""

from distread.cli.app import main

__all__ = ["main"]
