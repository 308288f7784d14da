"""The commands, and how the program ends."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

import typer

from distread.cli.explain import explain
from distread.cli.options import with_option_groups
from distread.cli.probe import probe
from distread.cli.read import read
from distread.cli.terminal import note
from distread.errors import DistreadError

app = typer.Typer(
    help="Plan, price and run reads of Parquet in object storage.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can show local variables, and those hold secrets
)
for command in explain, probe, read:
    app.command()(with_option_groups(command))


def main(arguments: Sequence[str] | None = None) -> None:
    # As an exception, so that a half-written file is removed on the way out.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(arguments, prog_name="distread")  # typer itself ends quietly on Ctrl-C and on a closed pipe
    except (DistreadError, OSError) as error:
        note(f"distread: {error}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before)
